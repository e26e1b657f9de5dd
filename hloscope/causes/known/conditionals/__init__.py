"""The causes that lie in a conditional."""
