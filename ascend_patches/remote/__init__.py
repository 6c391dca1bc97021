"""Checks a running server through its HTTP API. It needs no torch and no vLLM."""
