"""Users' own search spaces and constraints."""
