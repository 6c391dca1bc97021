"""Launches kernels and moves tensors, for the operations."""
