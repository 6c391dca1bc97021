"""What an operator does to a real `vllm serve` with two ranks."""
