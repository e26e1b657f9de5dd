"""Reads the error messages and logs of runs that ran out of memory."""
