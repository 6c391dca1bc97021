"""The entries of the 310P's own V2 samplers."""

import copy
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from ascend_patches.core import runtime
from ascend_patches.features.logprobs.v2_310p import Asked
from ascend_patches.features.step import handing_back, rows, warm_up, with_torch
from ascend_patches.features.step.columns import GREEDY_BELOW
from ascend_patches.features.step.options import Options, rows_of
from ascend_patches.features.step.slots import Part
from ascend_patches.features.step.with_torch import TorchRows
from ascend_patches.patching import kept

_PATCH = "v2_step_310p"
_MODE = "raw_logprobs"  # this sampler knows no other


class _AlreadyDrawn:
    """A sampler whose rows all look greedy, with the tokens that we drew as their best.

    So the release checks the draft tokens against those, and does its own bookkeeping.
    """

    _temperature_np = None

    def __init__(self, sampler: Any, tokens: Tensor) -> None:
        self._batch_max_num_logprobs = sampler._batch_max_num_logprobs
        self._tokens = tokens

    def apply_sampling_params(self, *args: Any, **kwargs: Any) -> Any:
        return SimpleNamespace(argmax=lambda dim: self._tokens)


def init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    warm_up.run("v2", self.vocab_size, self.device)


@handing_back.counted_apart
def call(original: Any, self: Any, logits: Tensor, input_batch: Any) -> Any:
    if reason := _reason(self, logits, input_batch):
        runtime.hand_back(_PATCH, reason)
        return original(self, logits, input_batch)

    def release(filtered: Tensor, _: Tensor) -> Tensor:
        part = Part(input_batch, _seeded(self, input_batch))
        tokens: Tensor = original(_plain(self), filtered, part).sampled_token_ids[:, 0]
        return tokens

    count = self._batch_max_num_logprobs(input_batch.idx_mapping_np)
    tokens, found = _sample(self, logits, input_batch, release, count)
    ones, logprobs = torch.ones_like(tokens), found and LogprobsTensors(*found)
    return SamplerOutput(tokens[:, None], logprobs, None, ones, torch.zeros_like(ones))


@handing_back.counted_apart
def call_with_drafts(
    original: Any, self: Any, logits: Tensor, input_batch: Any, draft_logits: Any
) -> Any:
    sampler = self.sampler
    if reason := _reason(sampler, logits, input_batch) or handing_back.reason_in(self, options=0):
        runtime.hand_back(_PATCH, reason)
        return original(self, logits, input_batch, draft_logits)

    def release(filtered: Tensor, _: Tensor) -> Tensor:
        self.sampler, part = _plain(sampler), Part(input_batch, _seeded(sampler, input_batch))
        return part.by_row(original(self, filtered, part, None))

    try:
        tokens, _ = _sample(sampler, logits, input_batch, release, None)
        self.sampler = _AlreadyDrawn(sampler, tokens)
        return original(self, logits, input_batch, draft_logits)
    finally:
        self.sampler = sampler


def _reason(sampler: Any, logits: Tensor, batch: Any) -> str:
    slots = batch.idx_mapping_np
    if kept.of(sampler, Asked).needs_rows:
        return handing_back.LOGPROBS
    count = sampler._batch_max_num_logprobs(slots)
    return handing_back.reason_in(sampler, options=0) or handing_back.reason_of(
        batch.cu_num_logits_np[len(slots)], sampler.vocab_size, logits, count
    )


def _seeded(sampler: Any, batch: Any) -> Any:
    slots = batch.idx_mapping_np
    is_random = sampler._temperature_np[slots] >= GREEDY_BELOW
    return np.flatnonzero(sampler._seeds_set[slots] & is_random)


def _sample(
    sampler: Any, logits: Tensor, batch: Any, release: rows.Release, count: int | None
) -> tuple[Tensor, rows.Logprobs | None]:
    runtime.count_call(_PATCH)
    slots, starts = batch.idx_mapping_np, batch.cu_num_logits_np[: batch.num_reqs + 1]
    by_slot = (sampler._temperature_np, sampler._top_k_np, sampler._top_p_np, sampler._min_p_np)
    options = Options(*by_slot).of_rows(slots.repeat(np.diff(starts)))
    seeded = rows_of(_seeded(sampler, batch), starts)
    asking = np.flatnonzero(sampler._num_logprobs[slots] >= 0)
    drawn = TorchRows(
        logits, _edited(sampler, logits, batch), torch.int32, with_torch.host_uniforms, options,
        seeded if len(seeded) else None, asking if 0 < len(asking) < len(slots) else True,
    )  # fmt: skip
    return rows.sample(drawn, release, count, _MODE)


def _plain(sampler: Any) -> Any:
    """It only draws, from logits that have had their options."""
    plain = copy.copy(sampler)
    plain._batch_needs_logits_processing = lambda _: False
    plain._batch_max_num_logprobs = lambda _: None
    return plain


def _edited(sampler: Any, logits: Tensor, batch: Any) -> Tensor:
    """Apply the release's bias, bans and penalties, but none of its filters."""
    slots, has_drafts = batch.idx_mapping_np, len(logits) > batch.num_reqs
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
