"""A whole run, from the request to the tables."""
