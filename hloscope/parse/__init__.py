"""Readers of XLA's text formats. They know formats and nothing else."""
