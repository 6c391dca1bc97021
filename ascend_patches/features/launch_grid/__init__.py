"""Triton launches that are outside Ascend's grid limit."""
