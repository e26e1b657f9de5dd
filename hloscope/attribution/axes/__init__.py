"""Follows one axis of a large value through the whole program, to learn where it comes from and where it can be cut."""
