"""Finds attention in a differentiated program by what it computes, and puts a fused kernel in its place.

`region` follows a matrix product's result up to the next products. `probe` runs the ops in between on a few rows, which
establishes the scale and what each mask does. `fusing` builds the replacement, and `kernel` is the op that it calls.
"""
