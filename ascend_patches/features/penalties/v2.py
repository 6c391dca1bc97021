"""The V2 sampler's PenaltiesState."""

from dataclasses import dataclass
from typing import Any

import torch

from ascend_patches.core import runtime
from ascend_patches.features.history.v2 import histories, warm_up_steps
from ascend_patches.features.penalties.v2_ops import OPERATION, SlotPenalties
from ascend_patches.features.penalties.v2_tables import Lent
from ascend_patches.patching import kept


@dataclass
class _State:
    penalties: SlotPenalties
    resumed: int | None = None  # how often the patch had come back when the lists were made
    strengths_changed: bool = False


def init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if steps := warm_up_steps(self.req_states, OPERATION):
        _admit(self, [0])
    for logits, step in steps:
        _ours(self).penalties.apply(logits, step, 1)


def add_request(original: Any, self: Any, req_idx: int, sampling_params: Any) -> Any:
    if ours := kept.find(self, _State):
        ours.strengths_changed = True
    return original(self, req_idx, sampling_params)


def apply_staged_writes(original: Any, self: Any) -> None:
    ours = kept.find(self, _State)
    if self._new_penalties_reqs or (ours and ours.strengths_changed):
        _admit(self, self._new_penalties_reqs)
        # With no new request left, the original skips its bincount.
        self._new_penalties_reqs.clear()
    original(self)


def apply_penalties(
    original: Any,
    self: Any,
    logits: torch.Tensor,
    expanded_idx_mapping: torch.Tensor,
    idx_mapping_np: Any,
    input_ids: torch.Tensor,
    expanded_local_pos: torch.Tensor,
    num_speculative_tokens: int = 0,
) -> None:
    if b"\1" in self.use_penalty.take(idx_mapping_np).tobytes():  # `any` costs a third of a launch
        step = (expanded_idx_mapping, input_ids, expanded_local_pos)
        if (lent := kept.of(self, Lent)).is_behind:
            lent.is_behind, _ours(self).resumed = False, None
        _ours(self).penalties.apply(logits, step, len(idx_mapping_np), lent.bounds)


def apply(original: Any, self: Any, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
    rows = (ctx.expanded_idx_mapping, ctx.idx_mapping_np, ctx.input_ids, ctx.expanded_local_pos)
    apply_penalties(original, self, logits, *rows)
    return logits


def _ours(state: Any) -> _State:
    # The state may be older than the patch, or have gone on without it. A step would catch the
    # lists up too, but at the square of the tokens that they have missed.
    ours = kept.find(state, _State)
    if ours is None:
        tables = (state.prompt_bin_mask, state.output_bin_counts)
        ours = kept.put(state, _State(SlotPenalties(histories(state.req_states), *tables)))
    if ours.resumed != (resumed := runtime.resumed.get(OPERATION, 0)):
        ours.resumed = resumed
        _admit(state, sorted(set(state.use_penalty.nonzero()[0]) - set(state._new_penalties_reqs)))
    return ours


def _admit(state: Any, slots: list[int]) -> None:
    ours = _ours(state)
    ours.strengths_changed = False
    ours.penalties.set_strengths(
        state.repetition_penalty.np, state.frequency_penalty.np, state.presence_penalty.np
    )
    ours.penalties.admit(slots, state.req_states.prompt_len.gpu)
