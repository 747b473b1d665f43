"""Searching again on recorded times, and timing stored winners again."""
