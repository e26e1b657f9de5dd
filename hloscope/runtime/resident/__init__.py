"""Turns the agent's counts of resident arrays into rows, and takes those counts for a block of this process."""
