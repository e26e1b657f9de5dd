"""Predicts the memory and the time of an edited program, and chooses the edits that meet a budget."""
