"""The entries of the 310P's own V2 samplers. A batch with no plan goes to the original."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from ascend_patches.features.step import ops, plan, stepping_aside
from ascend_patches.features.step.ops import logprobs
from ascend_patches.features.step.plan import Options, Plan
from ascend_patches.patching import kept

_MODE = "raw_logprobs"  # this sampler knows no other


@dataclass
class _State:
    key: tuple[bytes, bytes] | None = None
    plan: Plan | None = None


class _AlreadyDrawn:
    """A sampler whose rows all look greedy, with the tokens that we drew as their best.

    So the release checks the draft tokens against those, and does its own bookkeeping.
    """

    _temperature_np = None

    def __init__(self, sampler: Any, tokens: Tensor) -> None:
        self._batch_max_num_logprobs = sampler._batch_max_num_logprobs
        self._ascend_tokens = tokens

    def apply_sampling_params(self, *args: Any, **kwargs: Any) -> Any:
        return SimpleNamespace(argmax=lambda dim: self._ascend_tokens)


def add_request(original: Any, self: Any, req_idx: int, sampling_params: Any) -> None:
    kept.of(self, _State).key = None
    original(self, req_idx, sampling_params)


def call(original: Any, self: Any, logits: Tensor, input_batch: Any) -> Any:
    batch, left = input_batch, None
    planned = _plan_for(self, logits, batch)
    if planned is None:
        return original(self, logits, batch)
    if (rows := planned.left_rows) is not None:
        # A seeded row keeps its tokens, since the release draws it as it would in any batch.
        some = SimpleNamespace(
            num_reqs=len(rows),
            idx_mapping_np=batch.idx_mapping_np[planned.left],
            cu_num_logits_np=np.arange(len(rows) + 1),
            expanded_idx_mapping=batch.expanded_idx_mapping[rows],
            seq_lens=batch.seq_lens,
        )
        left = original(self, logits[rows], some).sampled_token_ids[:, 0]
    tokens = ops.sample(_edited(self, logits, batch, False), planned, torch.int32, left)
    count, found = self._batch_max_num_logprobs(batch.idx_mapping_np), None
    if count is not None:
        found = LogprobsTensors(*logprobs.of_tokens(logits, tokens, count, _MODE))
    ones = batch.seq_lens.new_ones(batch.num_reqs)
    return SamplerOutput(tokens[:, None], found, None, ones, torch.zeros_like(ones))


def call_with_drafts(
    original: Any, self: Any, logits: Tensor, input_batch: Any, draft_logits: Any
) -> Any:
    sampler = self.sampler
    planned = _plan_for(sampler, logits, input_batch)
    if planned is None or planned.left_rows is not None:
        return original(self, logits, input_batch, draft_logits)
    tokens = ops.sample(_edited(sampler, logits, input_batch, True), planned, torch.int32)
    self.sampler = _AlreadyDrawn(sampler, tokens)
    try:
        return original(self, logits, input_batch, draft_logits)
    finally:
        self.sampler = sampler


def _plan_for(sampler: Any, logits: Tensor, batch: Any) -> Plan | None:
    """The plan stands until the batch changes."""
    slots, vocab = batch.idx_mapping_np, sampler.vocab_size
    starts = batch.cu_num_logits_np[: len(slots) + 1]
    if logits.shape != (starts[-1], vocab) or not len(slots):
        return None
    state, key = kept.of(sampler, _State), (slots.tobytes(), starts.tobytes())
    if key != state.key:
        state.key, state.plan = key, None
        count = sampler._batch_max_num_logprobs(slots)
        if not stepping_aside.is_needed() and (count is None or logprobs.serves(count, vocab)):
            by_slot = Options(
                sampler._temperature_np, sampler._top_k_np, sampler._top_p_np, sampler._min_p_np,
                sampler._seeds_set,
            )  # fmt: skip
            options = by_slot.of_rows(slots.repeat(np.diff(starts)))
            mode = "" if count is None else _MODE
            state.plan = plan.make(options, vocab, logits.device, mode)
    return state.plan


def _edited(sampler: Any, logits: Tensor, batch: Any, has_drafts: bool) -> Tensor:
    """Apply the release's bias, bans and penalties, but none of its filters."""
    slots = batch.idx_mapping_np
    has_bias = (sampler._use_allowed[slots] | sampler._use_logit_bias[slots]).any()
    if not (has_bias or sampler.needs_cpu_token_history(slots)):
        return logits
    editor, states = copy.copy(sampler), copy.copy(sampler.sampling_states)
    states.temperature = states.min_p = SimpleNamespace(gpu=torch.zeros_like(states.min_p.gpu))
    editor.sampling_states = states
    editor._top_k_np = np.full_like(sampler._top_k_np, sampler.vocab_size)
    editor._top_p_np = np.ones_like(sampler._top_p_np)
    drafts = (batch.input_ids[batch.logits_indices], batch.expanded_local_pos) if has_drafts else ()
    edited: Tensor = editor.apply_sampling_params(
        logits, batch.expanded_idx_mapping, slots, *drafts
    )
    return edited
