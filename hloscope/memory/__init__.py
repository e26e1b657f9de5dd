"""The compiled timeline, its replay, the eager estimate and their join. No I/O."""
