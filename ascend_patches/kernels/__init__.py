"""Triton kernels and their launch plans. Imported only where Triton may run."""
