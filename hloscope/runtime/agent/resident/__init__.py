"""Finds the arrays that stay on the device between steps, and the variables that hold them."""
