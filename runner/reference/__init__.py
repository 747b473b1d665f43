"""Verification: the reference product, its tolerance, and the comparison."""
