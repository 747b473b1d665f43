"""Storing studies: the journal, the database, the tables derived from them, and recordings."""
