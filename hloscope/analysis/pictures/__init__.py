"""Chooses what a diagram shows."""
