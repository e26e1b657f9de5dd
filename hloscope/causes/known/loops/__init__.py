"""The causes that lie in a loop."""
