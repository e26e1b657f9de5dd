"""This layer finds what a buffer belongs to: the op that really made it, its source line, its layer and its role."""
