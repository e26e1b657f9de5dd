"""Analyses many modules at once."""
