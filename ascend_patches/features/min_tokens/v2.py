"""`min_tokens` in the V2 sampler, whose kernel bans stop tokens even if nothing else is left."""

from typing import Any

import numpy as np
from torch import Tensor

from ascend_patches.device.tensors import upload
from ascend_patches.features.min_tokens import ops


def add_request(
    original: Any, self: Any, req_idx: int, prompt_len: int, sampling_params: Any
) -> None:
    ops.drop_strays(sampling_params, self.sampling_states.vocab_size)
    state = self.logit_bias_state
    if not hasattr(state, "_ascend_last_resort"):
        state._ascend_last_resort = np.zeros(state.max_num_reqs, bool)
    has_grammar = sampling_params.structured_outputs is not None
    state._ascend_last_resort[req_idx] = has_grammar and sampling_params.min_tokens > 0
    original(self, req_idx, prompt_len, sampling_params)


def end_one_sooner(
    original: Any, self: Any, req_idx: int, prompt_len: int, sampling_params: Any
) -> None:
    """Before 0.24 the kernel takes the last token's position for the length."""
    original(self, req_idx, prompt_len - 1, sampling_params)


def apply_logit_bias(
    original: Any, self: Any, logits: Tensor, slots: Tensor, slots_np: Any, pos: Tensor
) -> None:
    last_resort = getattr(self, "_ascend_last_resort", None)
    if last_resort is None or not last_resort[slots_np].any():
        return original(self, logits, slots, slots_np, pos)
    with ops.undone_if_stuck(logits, upload(last_resort.copy(), logits.device)[slots]):
        original(self, logits, slots, slots_np, pos)
