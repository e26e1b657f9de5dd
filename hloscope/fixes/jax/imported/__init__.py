"""Reads another framework's StableHLO as a JAX function, so that the rewrites need no second set of rules."""
