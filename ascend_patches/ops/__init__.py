"""One file an operation: checks the input and picks the back end. Knows nothing of vLLM."""
