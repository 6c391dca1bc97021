"""Puts requests through vLLM's own samplers, for `verify`, `bench`, tests and benchmarks."""
