"""`min_p` and `logit_bias` under speculative decoding, which vLLM refuses or ignores."""
