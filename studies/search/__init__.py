"""Scheduling the searches of many problems, and their final comparisons."""
