"""Ranks must draw the same tokens, so a kernel that leads to a token does only exact arithmetic.

It compares, adds integers, or rounds once. It has no `exp`, no sum of floats, and no product that
a compiler could fuse with a sum.
"""
