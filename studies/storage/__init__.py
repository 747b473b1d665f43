"""Keeping studies: the journal, PostgreSQL, the tables and recordings."""
