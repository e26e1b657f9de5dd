"""Traces, compiles and measures JAX functions, with Flax NNX and Equinox on top."""
