"""The V2 samplers' entries. A batch that the plan does not cover goes to the original."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample import sampler as released

from ascend_patches.features.history.v2 import _logits_dtypes
from ascend_patches.features.step import ops, plan, stepping_aside, warm_up
from ascend_patches.features.step.ops import drafts, logprobs
from ascend_patches.features.step.plan import Array, Options, Plan
from ascend_patches.patching import kept

_OTHER_RULES = ("use_block_verification", "enable_adaptive_verification", "fly_window_size")
_is_rehearsal = False


@dataclass
class _State:
    """A sampler's plan, which stands until its batch changes."""

    arguments: list[str]  # what this release's `sample` takes after the logits
    key: tuple[bytes, bytes] | None = None
    plan: Plan | None = None
    layout: drafts.Layout | None = None
    edits: bool = False
    logprobs: int = -1


class _WithoutFilters:
    """Sampling states that leave temperature, min-p, top-k and top-p to us."""

    def __init__(self, states: Any) -> None:
        self._ascend_states = states

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ascend_states, name)

    def apply_temperature(self, logits: Tensor, *rows: Any) -> Tensor:
        return logits

    apply_min_p = apply_top_k_top_p = apply_temperature


def init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    config = kwargs.get("vllm_config", args[0] if args else None)
    if (
        type(self) is not released.Sampler
        # Ranks then draw for different requests, from generators that are seeded alike.
        or getattr(getattr(config, "parallel_config", None), "enable_batch_sharded_sampling", False)
        or self.use_fp64_gumbel
        or getattr(self, "return_sampling_mask", False)
        or getattr(self, "trace_replay_state", None)
    ):
        return
    signature: inspect.Signature = inspect.signature(self.apply_sampling_params)
    _, *names = signature.parameters
    kept.put(self, _State([name for name in names if name != "skip_top_k_top_p"]))
    device = self.req_states.total_len.gpu.device
    warm_up.run(self.sampling_states.vocab_size, _logits_dtypes(), torch.int64, device)


def add_request(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    if state := kept.find(self, _State):
        state.key = None
    return original(self, *args, **kwargs)


def rehearse(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The release must size its memory and compile for its own step, which any batch may need."""
    global _is_rehearsal
    before, _is_rehearsal = _is_rehearsal, True
    try:
        return original(*args, **kwargs)
    finally:
        _is_rehearsal = before


def call(original: Any, self: Any, logits: Tensor, input_batch: Any) -> Any:
    state = _state_for(self, logits, input_batch)
    if state is None:
        return original(self, logits, input_batch)
    nans = released.get_num_nans(logits) if self.compute_nans else None
    tokens, found = _draw(self, state, logits, input_batch, None)
    ones = input_batch.seq_lens.new_ones(input_batch.num_reqs)
    return released.SamplerOutput(tokens[:, None], found, nans, *_counts(self, ones, input_batch))


def call_with_drafts(
    original: Any, self: Any, logits: Tensor, input_batch: Any, draft_logits: Any = None
) -> Any:
    sampler, batch = self.sampler, input_batch
    is_plain = draft_logits is None and self.synthetic_conditional_rates is None
    is_plain = is_plain and not any(getattr(self, rule, False) for rule in _OTHER_RULES)
    state: _State | None = _state_for(sampler, logits, batch) if is_plain else None
    if state is None or batch.num_reqs == logits.shape[0]:
        return original(self, logits, batch, draft_logits)
    if state.layout is None:
        starts, places = (
            batch.cu_num_logits_np[: batch.num_reqs + 1],
            self.num_speculative_steps + 1,
        )
        # A request's inputs are its last token, and then its draft tokens.
        state.layout = drafts.layout(np.diff(starts) - 1, starts[:-1] + 1, places, logits.device)
    nans = released.get_num_nans(logits) if sampler.compute_nans else None
    inputs = _inputs_with_drafts(sampler, batch)
    tokens, found = _draw(sampler, state, logits, batch, inputs)
    accepted = drafts.accept(tokens, inputs, state.layout)
    counts = (accepted != drafts.NO_TOKEN).sum(1, dtype=torch.int32)
    return released.SamplerOutput(accepted, found, nans, *_counts(sampler, counts, batch))


def _state_for(sampler: Any, logits: Tensor, batch: Any) -> _State | None:
    state: _State | None = kept.find(sampler, _State)
    if state is None or _is_rehearsal or logits.shape[1] != sampler.sampling_states.vocab_size:
        return None
    slots, starts = batch.idx_mapping_np, batch.cu_num_logits_np
    if (key := (slots.tobytes(), starts.tobytes())) != state.key:
        state.key, state.layout = key, None
        state.logprobs = sampler.sampling_states.max_num_logprobs(slots) if len(slots) else -1
        state.edits = _edits(sampler, slots)
        state.plan = _plan_for(sampler, state, slots, np.diff(starts[: len(slots) + 1]), logits)
    return state if state.plan and state.plan.rows == logits.shape[0] else None


def _edits(sampler: Any, slots: Array) -> bool:
    if hasattr(sampler, "logits_processors"):
        bias, penalties, bad_words, *custom = sampler.logits_processors
    else:
        bias, penalties = sampler.logit_bias_state, sampler.penalties_state
        bad_words, custom = sampler.bad_words_state, []
    flags = [bias.use_logit_bias, penalties.use_penalty, bad_words.num_bad_words.np]
    if (thinking := getattr(sampler, "thinking_budget_state", None)) and thinking.enabled:
        flags.append(thinking.use_thinking_budget)
    return bool(custom) or any(flag[slots].any() for flag in flags)


def _plan_for(
    sampler: Any, state: _State, slots: Array, rows: Array, logits: Tensor
) -> Plan | None:
    states, chosen_ids = sampler.sampling_states, sampler.logprob_token_ids_state
    vocab, mode = states.vocab_size, sampler.logprobs_mode if state.logprobs >= 0 else ""
    if (
        not len(slots)
        or stepping_aside.is_needed()
        or chosen_ids.max_num_token_ids(slots)
        or (mode and not logprobs.serves(state.logprobs, vocab))
    ):
        return None
    numbers = (states.temperature, states.top_k, states.top_p, states.min_p)
    by_slot = Options(*(number.np for number in numbers), states.seeds_set)  # type: ignore[call-arg]
    planned = plan.make(by_slot.of_rows(slots.repeat(rows)), vocab, logits.device, mode)
    # Rows that are left to the release are processed twice, which a custom processor may count.
    may_split = rows.max() == 1 and len(getattr(sampler, "logits_processors", ())) <= 3
    return planned if planned and (may_split or planned.left_rows is None) else None


def _draw(
    sampler: Any, state: _State, logits: Tensor, batch: Any, inputs: Tensor | None
) -> tuple[Tensor, Any]:
    planned, processed, left, filtered = state.plan, logits, None, None
    assert planned is not None
    if state.edits or planned.left_rows is not None:
        arguments = _arguments(state, batch, inputs)
        if (rows := planned.left_rows) is not None:
            # A seeded row keeps its tokens, since the release draws it as it would in any batch.
            own = (a[rows] if torch.is_tensor(a) else a[planned.left] for a in arguments)
            left, filtered = sampler.sample(logits[rows], *own, return_logprobs=state.logprobs >= 0)
        if state.edits:
            editor = copy.copy(sampler)
            editor.sampling_states = _WithoutFilters(sampler.sampling_states)
            processed = editor.apply_sampling_params(logits, *arguments)
    tokens = ops.sample(processed, planned, torch.int64, left)
    if state.logprobs < 0:
        return tokens, None
    mode = sampler.logprobs_mode
    found = ops.score(logits, processed, planned, tokens, state.logprobs, mode, filtered)
    starts = batch.cu_num_logits_np.tolist() if planned.rows != batch.num_reqs else None
    return tokens, LogprobsTensors(*found, starts)


def _arguments(state: _State, batch: Any, inputs: Tensor | None) -> list[Any]:
    def argument(name: str) -> Any:
        if name == "pos":
            return batch.positions[batch.logits_indices]
        if name == "input_ids":
            return batch.input_ids[batch.logits_indices] if inputs is None else inputs
        if name == "seq_lens_upper_bound_np":
            return batch.seq_lens_cpu_upper_bound.numpy()
        return getattr(batch, name)

    return list(map(argument, state.arguments))


def _inputs_with_drafts(sampler: Any, batch: Any) -> Tensor:
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler

    inputs: Tensor
    # From vLLM 0.31, draft tokens that follow a prefill are placeholders, and are marked so.
    if hasattr(rejection_sampler, "gather_draft_sampled"):
        inputs, _ = rejection_sampler.gather_draft_sampled(
            batch.input_ids, batch.positions, batch.logits_indices, batch.expanded_idx_mapping,
            batch.expanded_local_pos, sampler.req_states.prefill_len.gpu,
        )  # fmt: skip
    else:
        inputs = batch.input_ids[batch.logits_indices]
    return inputs


def _counts(sampler: Any, sampled: Tensor, batch: Any) -> Any:
    return released.get_num_sampled_and_rejected(
        sampled, batch.seq_lens, batch.cu_num_logits, batch.idx_mapping,
        sampler.req_states.prefill_len.gpu,
    )  # fmt: skip
