"""Finds and opens a module's files."""
