"""Bad words in the 310P's own V2 sampler, which keeps its histories on the host."""

from typing import Any

import torch

from ascend_patches.features.bad_words import v1_ops
from ascend_patches.features.history.rows import HostRows
from ascend_patches.patching import kept


class _Indexes(dict[int, v1_ops.WordIndex]):
    """Those of the last step's slots."""


def apply_bad_words(
    original: Any,
    logits: torch.Tensor,
    *,
    req_states: Any,
    bad_words_token_ids: dict[int, list[list[int]]],
    use_bad_words: Any,
    expanded_idx_mapping: torch.Tensor,
    input_ids: torch.Tensor | None = None,
    expanded_local_pos: torch.Tensor | None = None,
) -> None:
    slots = expanded_idx_mapping.tolist()
    inputs, depths = [], [0] * len(slots)
    if input_ids is not None and expanded_local_pos is not None:
        inputs, depths = input_ids.tolist(), expanded_local_pos.tolist()
    before, indexes = kept.of(req_states, _Indexes), kept.put(req_states, _Indexes())
    for slot in set(slots):
        if slot >= 0 and use_bad_words[slot]:
            index, its = before.get(slot), bad_words_token_ids[slot]
            indexes[slot] = index if index and index.words == its else v1_ops.WordIndex(its)
    tails = {slot: _tail(req_states, slot, indexes[slot].longest) for slot in indexes}
    words = {row: indexes[slot] for row, slot in enumerate(slots) if slot in indexes}
    histories = [
        tails.get(slot, []) + inputs[row + 1 - depths[row] : row + 1]
        for row, slot in enumerate(slots)
    ]
    v1_ops.apply(logits, words, HostRows(histories))


def _tail(requests: Any, slot: int, length: int) -> list[int]:
    """The last tokens of a request's output, and none of its prompt."""
    start, end = int(requests.prompt_len.np[slot]), int(requests.total_len.np[slot])
    return requests.all_token_ids.cpu[slot, max(start, end - length) : end].tolist()
