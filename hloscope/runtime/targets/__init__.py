"""Compiles for a device that is not at hand, in a child process."""
