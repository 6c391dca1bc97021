"""`min_tokens` in the 310P's own V2 sampler, which has none. Its histories are on the host."""

from collections.abc import Set
from typing import Any

from torch import Tensor

from ascend_patches.features.min_tokens import ops
from ascend_patches.patching import kept


class _Entries(dict[int, tuple[int, Set[int]]]):
    """By slot: `min_tokens`, and the stop tokens."""


def add_request(original: Any, self: Any, req_idx: int, sampling_params: Any) -> None:
    original(self, req_idx, sampling_params)
    ops.drop_strays(sampling_params, self.vocab_size)
    entries = kept.of(self, _Entries)
    entries.pop(req_idx, None)
    if sampling_params.min_tokens:
        entries[req_idx] = sampling_params.min_tokens, ops.stops_of(sampling_params)


def or_is_too_short(original: Any, self: Any, idx_mapping_np: Any) -> bool:
    """Without this the step skips its processing, and the host does not count the tokens."""
    return original(self, idx_mapping_np) or bool(_missing(self, idx_mapping_np))


def apply_postprocess(
    original: Any,
    self: Any,
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    idx_mapping_np: Any,
    input_ids: Tensor | None = None,
    expanded_local_pos: Tensor | None = None,
) -> Tensor:
    if missing := _missing(self, idx_mapping_np):
        # The original waits for the device too. A request's rows are next to each other.
        slots, first_rows = expanded_idx_mapping.tolist(), dict[int, int]()
        stops = {
            row: kept.of(self, _Entries)[slot][1]
            for row, slot in enumerate(slots)
            if row - first_rows.setdefault(slot, row) < missing.get(slot, 0)
        }
        ops.ban(logits, stops)
    return original(
        self, logits, expanded_idx_mapping, idx_mapping_np, input_ids, expanded_local_pos
    )


def _missing(sampler: Any, slots: Any) -> dict[int, int]:
    """How many more tokens each request needs before it may stop."""
    entries, states = kept.of(sampler, _Entries), sampler.req_states
    missing = {
        slot: entries[slot][0] - int(states.total_len.np[slot] - states.prompt_len.np[slot])
        for slot in entries.keys() & slots.tolist()
    }
    return {slot: count for slot, count in missing.items() if count > 0}
