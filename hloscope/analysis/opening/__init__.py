"""Chooses a module among those of a path, and reads it."""
