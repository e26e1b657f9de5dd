"""Judges the failures of a log, and chooses their remedies."""
