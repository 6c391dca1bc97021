"""Every sampled id is in the vocabulary, even if no token is possible."""
