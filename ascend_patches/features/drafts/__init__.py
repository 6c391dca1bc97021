"""Draft tokens (speculative decoding)."""
