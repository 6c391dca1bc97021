"""Logprobs: their modes, their ranks, and those of chosen token ids."""
