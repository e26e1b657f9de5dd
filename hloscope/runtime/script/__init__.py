"""Runs the user's command for `hloscope run`."""
