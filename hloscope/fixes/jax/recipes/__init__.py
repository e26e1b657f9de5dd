"""Turns a plan's edits into changes to the user's source, and offers only those that it has compiled."""
