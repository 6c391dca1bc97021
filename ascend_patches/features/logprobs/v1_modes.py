"""Makes vllm-ascend's V1 runner report logprobs in the engine's mode, with draft tokens too."""

from math import inf
from typing import Any

from torch import Tensor

from ascend_patches.patching.overrides import also_on_overrides


@also_on_overrides
def take_the_engines_mode(original: Any, self: Any, logits: Any, spec_decode_metadata: Any) -> Any:
    """The runner builds its samplers with the default mode, and the 310P's builds them again."""
    mode = self.model_config.logprobs_mode
    if self.sampler.topk_topp_sampler.logprobs_mode != mode:
        self.sampler.logprobs_mode = self.sampler.topk_topp_sampler.logprobs_mode = mode
        if (rejection := getattr(self, "rejection_sampler", None)) is not None:
            rejection.is_processed_logprobs_mode = mode.startswith("processed")
            rejection.is_logits_logprobs_mode = mode.endswith("logits")
    return original(self, logits, spec_decode_metadata)


def score_prompts(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Before 0.26 a prompt gets logprobs even if the mode asks for logits."""
    if not (self.num_prompt_logprobs and self.model_config.logprobs_mode.endswith("logits")):
        return original(self, *args, **kwargs)
    self.sampler.compute_logprobs = Tensor.float
    try:
        return original(self, *args, **kwargs)
    finally:
        del self.sampler.compute_logprobs


def score_drafts(
    original: Any, self: Any, count: int, metadata: Any, logits: Tensor, target: Any, *rest: Any
) -> Any:
    """From 0.20, vllm-ascend passes a greedy batch's processed logits in a tuple."""
    target = target[0] if isinstance(target, tuple) else target
    if self.is_processed_logprobs_mode:
        # 0.23 makes -inf finite, so a token that a grammar forbids would have a logprob.
        target = target.masked_fill(logits[metadata.target_logits_indices] == -inf, -inf)
    return original(self, count, metadata, logits, target, *rest)


def score_raw_drafts(
    original: Any, self: Any, count: int, metadata: Any, logits: Tensor, target: Any, *rest: Any
) -> Any:
    """vLLM 0.13 processes its "raw" copy in place."""
    if not self.is_processed_logprobs_mode:
        target = logits[metadata.target_logits_indices]
    return original(self, count, metadata, logits, target, *rest)


def unwrap_draft_logprobs(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """The runner takes vLLM's finished lists for row counts, and stores them in that field."""
    logprobs, *rest = original(self, *args, **kwargs)
    if logprobs is not None and isinstance(logprobs.cu_num_generated_tokens, tuple):
        logprobs = logprobs.cu_num_generated_tokens
    return logprobs, *rest
