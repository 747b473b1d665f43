"""Judging a configuration that a user gives, and proposing a fix."""
