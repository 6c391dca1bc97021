"""vllm-ascend's own engines on the mocked chip, against a plain reference."""
