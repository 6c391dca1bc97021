"""Times our patches beside vLLM's and vllm-ascend's own code. See docs/benchmarks.md."""
