"""A prompt's logprobs where data-parallel replicas share the LM head."""
