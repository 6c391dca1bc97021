"""Keeps each row of the V1 batch's `allowed_token_ids` mask with its own request.

A mask that has strayed stays wrong, so `condense` and `swap_states` go on after `disable`. As
bookkeeping, they count their own calls.
"""

import copy
from typing import Any

from ascend_patches.core import runtime


def condense(original: Any, self: Any) -> None:
    """A request that moves leaves its mask behind, for whoever takes the row next."""
    rows_before = len(self.req_ids)
    original(self)
    if self.has_allowed_token_ids:
        runtime.count_call("v1_allowed_tokens")
        self.allowed_token_ids_mask_cpu_tensor[self.num_reqs : rows_before] = False


def swap_states(original: Any, self: Any, i1: int, i2: int) -> None:
    """vLLM swaps two views of one tensor, so both rows end up with the second's mask."""
    if not self.has_allowed_token_ids:
        return original(self, i1, i2)
    runtime.count_call("v1_allowed_tokens")
    first = self.allowed_token_ids_mask_cpu_tensor[i1].clone()
    original(self, i1, i2)
    self.allowed_token_ids_mask_cpu_tensor[i2] = first


def apply_to_drafts(
    original: Any, self: Any, logits: Any, sampling_metadata: Any, metadata: Any
) -> Any:
    """vLLM counts the requests by their outputs, which it leaves out unless they are needed."""
    if not sampling_metadata.output_token_ids:
        sampling_metadata = copy.copy(sampling_metadata)
        sampling_metadata.output_token_ids = [()] * len(metadata.num_draft_tokens)
    return original(self, logits, sampling_metadata, metadata)
