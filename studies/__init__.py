"""The search: sampling, scheduling, storage, tables and replay."""
