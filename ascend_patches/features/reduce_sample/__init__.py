"""vllm-ascend's `enable_reduce_sample`, where each rank keeps its own slice of the logits."""
