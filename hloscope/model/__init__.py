"""Frozen data: shapes, instructions, allocations, findings. Imports no other layer."""
