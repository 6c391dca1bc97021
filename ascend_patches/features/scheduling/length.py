"""The runner and the drafters, for a request that comes near a length limit."""

from functools import partial
from typing import Any

import numpy as np

# With these, `max_position_embeddings` is only the length of the table.
_PLAIN_ROPE = ("default", "linear", "llama3")


def propose_ngrams(original: Any, self: Any, sampled: Any, *args: Any, **kwargs: Any) -> Any:
    """The drafter stores the step's tokens again, after the end. One token always fits there."""
    if isinstance(sampled, list):  # beside a later vLLM, 0.23 takes a count first, and is right
        sampled = [tokens[:1] for tokens in sampled]
    return original(self, sampled, *args, **kwargs)


def prepare_inputs_310p(
    original: Any, self: Any, scheduler_output: Any, num_scheduled_tokens: Any
) -> Any:
    """The 310P leaves the mask empty, so an early pipeline stage counts a token for each chunk."""
    prepare = partial(_with_drafts, original) if self.use_async_spec_decode else original
    inputs = prepare(self, scheduler_output, num_scheduled_tokens)
    in_prefill = self.discard_request_mask.np
    in_prefill.fill(False)
    in_prefill[self.discard_request_indices.np[: self.num_discarded_requests]] = True
    return inputs


def _with_drafts(original: Any, self: Any, scheduler_output: Any, num_scheduled_tokens: Any) -> Any:
    """The 310P takes the rejected draft tokens off its counts, and then acts as if it had not."""
    batch = self.input_batch
    computed = batch.num_computed_tokens_cpu[: batch.num_reqs]
    assumed = computed + num_scheduled_tokens
    inputs = original(self, scheduler_output, num_scheduled_tokens)
    np.add(
        computed, num_scheduled_tokens, out=self.optimistic_seq_lens_cpu.numpy()[: len(computed)]
    )
    listed = self.discard_request_indices.np[: self.num_discarded_requests].tolist()
    in_prefill = [
        row for row in listed if assumed[row] < self.requests[batch.req_ids[row]].num_tokens
    ]
    if in_prefill != listed:
        self.num_discarded_requests = len(in_prefill)
        self.discard_request_indices.np[: len(in_prefill)] = in_prefill
        self.discard_request_indices.copy_to_gpu(len(in_prefill))
    return inputs


def lengthen_drafter(original: Any, self: Any) -> Any:
    """A drafter gets the target's positions, so its rotary table must be as long."""
    result = original(self)
    draft, target = self.draft_model_config, self.target_model_config
    if draft is not None and draft is not target:
        config = draft.hf_config
        rope = getattr(config, "rope_parameters", None) or {}
        is_short = getattr(config, "max_position_embeddings", np.inf) < target.max_model_len
        if is_short and rope.get("rope_type", "default") in _PLAIN_ROPE:
            config.max_position_embeddings = target.max_model_len
    return result
