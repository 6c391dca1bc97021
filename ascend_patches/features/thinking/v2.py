"""vLLM's V2 budget looks for the closing tag alone, but a tool call may end a thought too."""

import copy
import dataclasses
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ascend_patches.device.tensors import upload
from ascend_patches.patching import kept


class _OtherEnd:
    """What vLLM's own search keeps for each slot, for one more token that ends a thought."""

    def __init__(self, token: int, slots: int, device: torch.device) -> None:
        self.token, self.marker = token, upload(np.array([token], np.int32), device)
        self.last_start, self.last_end, self.read = (
            torch.zeros(slots, dtype=torch.int32, device=device) for _ in range(3)
        )

    def forget(self, slots: torch.Tensor) -> None:
        for places, value in ((self.last_start, -1), (self.last_end, -1), (self.read, 0)):
            places.index_copy_(0, slots, places.new_full(slots.shape, value))


@dataclasses.dataclass
class _Ends:
    tag: list[int] = dataclasses.field(default_factory=list)
    others: list[_OtherEnd] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _Context:
    expanded_idx_mapping: torch.Tensor
    idx_mapping: torch.Tensor
    idx_mapping_np: Any
    input_ids: torch.Tensor
    expanded_local_pos: torch.Tensor


def init(original: Any, self: Any, req_states: Any, reasoning_config: Any) -> None:
    original(self, req_states, reasoning_config)
    tag = self.enabled and reasoning_config.natural_reasoning_end_token_ids
    ends = getattr(reasoning_config, "_ascend_ends", ()) if self.enabled else ()
    others = [end[0] for end in ends if len(end) == 1 and end != tag]
    kept.put(self, _Ends(tag, [_OtherEnd(end, self.max_num_reqs, self.device) for end in others]))


def apply_staged_writes(original: Any, self: Any) -> None:
    for other in kept.of(self, _Ends).others:
        if self._reset_reqs:
            other.forget(upload(np.array(self._reset_reqs), self.device))
    original(self)


def apply(original: Any, self: Any, logits: torch.Tensor, *args: Any) -> None:
    """From vLLM 0.31 the arguments come in one context. Before, they are its fields, in order."""
    ends = kept.of(self, _Ends)
    ctx = args[0] if len(args) == 1 else _Context(*args)
    if not (ends.others and self.use_thinking_budget[ctx.idx_mapping_np].any()):
        original(self, logits, *args)
        return
    from vllm.v1.worker.gpu.sample import thinking_budget

    budgets = left = self.thinking_token_budget.gpu
    tokens, start = self.req_states.all_token_ids.gpu, self.reasoning_start_token_ids
    for other in ends.others:
        thinking_budget._update_committed_marker_cache_kernel[(len(ctx.idx_mapping_np),)](
            ctx.idx_mapping,
            budgets,
            tokens,
            tokens.stride(0),
            self.req_states.total_len.gpu,
            other.last_start,
            other.last_end,
            other.read,
            start,
            other.marker,
            START_LEN=len(start),
            NATURAL_END_LEN=1,
            MAX_LEN=len(start),
            BLOCK=thinking_budget._COLD_SCAN_BLOCK,
        )
        left = left.masked_fill(other.last_end > other.last_start, -1)
        if len(logits) > len(ctx.idx_mapping_np):  # among draft tokens, it passes for the tag
            drafts = ctx.input_ids.masked_fill(ctx.input_ids == other.token, ends.tag[0])
            ctx = dataclasses.replace(ctx, input_ids=drafts)
    spared = copy.copy(self)
    spared.thinking_token_budget = SimpleNamespace(gpu=left)
    original(spared, logits, *([ctx] if len(args) == 1 else vars(ctx).values()))
