"""`min_tokens`: no stop token before the output is long enough."""
