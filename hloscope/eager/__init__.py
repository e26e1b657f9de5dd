"""Estimates eager mode's memory from the unoptimised module, and joins it with the timeline. It does no I/O."""
