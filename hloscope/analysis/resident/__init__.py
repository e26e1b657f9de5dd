"""Judges the arrays that stay on the device outside the step."""
