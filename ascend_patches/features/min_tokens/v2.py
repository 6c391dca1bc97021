"""`min_tokens` in the V2 sampler, whose kernel bans stop tokens even if nothing else is left."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ascend_patches.device.tensors import upload
from ascend_patches.features.min_tokens import ops
from ascend_patches.patching import kept


class _LastResort(NamedTuple):
    by_slot: np.ndarray[Any, Any]


def add_request(
    original: Any, self: Any, req_idx: int, prompt_len: int, sampling_params: Any
) -> None:
    ops.drop_strays(sampling_params, self.sampling_states.vocab_size)
    state = self.logit_bias_state
    last_resort = kept.find(state, _LastResort)
    if last_resort is None:
        last_resort = kept.put(state, _LastResort(np.zeros(state.max_num_reqs, bool)))
    has_grammar = sampling_params.structured_outputs is not None
    last_resort.by_slot[req_idx] = has_grammar and sampling_params.min_tokens > 0
    original(self, req_idx, prompt_len, sampling_params)


def end_one_sooner(
    original: Any, self: Any, req_idx: int, prompt_len: int, sampling_params: Any
) -> None:
    """Before 0.24 the kernel takes the last token's position for the length."""
    original(self, req_idx, prompt_len - 1, sampling_params)


def apply_logit_bias(
    original: Any, self: Any, logits: Tensor, slots: Tensor, slots_np: Any, pos: Tensor
) -> None:
    last_resort = kept.find(self, _LastResort)
    if last_resort is None or not last_resort.by_slot[slots_np].any():
        return original(self, logits, slots, slots_np, pos)
    with ops.undone_if_stuck(logits, upload(last_resort.by_slot.copy(), logits.device)[slots]):
        original(self, logits, slots, slots_np, pos)
