"""The Triton kernels of the penalties."""
