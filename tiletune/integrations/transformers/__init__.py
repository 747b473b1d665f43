"""Swapping a table's kernels into a Transformers model."""
