"""The acceptance of draft tokens, in speculative decoding."""
