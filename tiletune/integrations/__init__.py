"""Adapters that put a table's kernels into other libraries' models."""
