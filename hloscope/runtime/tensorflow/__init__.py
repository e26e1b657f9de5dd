"""Traces, compiles and measures TensorFlow functions."""
