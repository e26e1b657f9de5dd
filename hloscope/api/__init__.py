"""Analysis and the public functions, which wire the other layers together."""
