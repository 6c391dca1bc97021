"""Real vLLM engines on the CPU testbed, each in a process of its own."""
