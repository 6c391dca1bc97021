"""One file a patch: vLLM's names in, a call of `ops` out."""
