"""The V2 sampler's BadWordsState."""

from itertools import pairwise
from typing import Any

import torch

from ascend_patches.features.bad_words.v2_ops import OPERATION, SlotBadWords
from ascend_patches.features.history.v2 import histories, warm_up_steps
from ascend_patches.patching import kept


def init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    for logits, step in warm_up_steps(self.req_states, OPERATION):
        _ours(self).apply(logits, step)


def add_request(original: Any, self: Any, req_idx: int, sampling_params: Any) -> Any:
    ours = _ours(self)
    # vLLM checks the limits, and keeps its own tables for after a revert.
    result = original(self, req_idx, sampling_params)
    ours.stage(req_idx, sampling_params.bad_words_token_ids or [])
    return result


def apply_staged_writes(original: Any, self: Any) -> None:
    original(self)
    _ours(self).flush(self.req_states.prompt_len.np)


def apply_bad_words(
    original: Any,
    self: Any,
    logits: torch.Tensor,
    expanded_idx_mapping: torch.Tensor,
    idx_mapping_np: Any,
    input_ids: torch.Tensor,
    expanded_local_pos: torch.Tensor,
) -> None:
    if self.num_bad_words.np.take(idx_mapping_np).tobytes().strip(b"\0"):  # cheaper than `any`
        step = (expanded_idx_mapping, input_ids, expanded_local_pos)
        _ours(self).apply(logits, step)


def apply(original: Any, self: Any, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
    rows = (ctx.expanded_idx_mapping, ctx.idx_mapping_np, ctx.input_ids, ctx.expanded_local_pos)
    apply_bad_words(original, self, logits, *rows)
    return logits


def _ours(state: Any) -> SlotBadWords:
    ours = kept.find(state, SlotBadWords)
    if ours is None:
        tokens, requests = state.bad_word_token_ids.gpu, state.req_states
        ours = SlotBadWords(histories(requests), len(tokens), tokens.shape[1], requests.vocab_size)
        # The state may be older than the patch.
        for slot in state.num_bad_words.np.nonzero()[0].tolist():
            ends = state.bad_word_offsets.gpu[slot, : state.num_bad_words.np[slot] + 1].tolist()
            flat = tokens[slot].tolist()
            ours.stage(slot, [flat[start:end] for start, end in pairwise(ends)])
        ours.flush(requests.prompt_len.np)
        kept.put(state, ours)
    return ours
