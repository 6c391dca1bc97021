"""What a client sees through `vllm serve`. See "Whole answers" in docs/suites.md."""
