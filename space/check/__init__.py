"""Reads a configuration that a user gives, judges it, and proposes a fix."""
