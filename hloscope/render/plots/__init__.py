"""The matplotlib figures."""
