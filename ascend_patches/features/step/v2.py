"""The V2 samplers' entries."""

import copy
import inspect
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample import sampler as released

from ascend_patches.core import runtime
from ascend_patches.features.drafts.v2_rules import noise_arguments, verifies_by_entropy
from ascend_patches.features.penalties import v2_tables
from ascend_patches.features.step import columns, handing_back, rows, warm_up, with_torch
from ascend_patches.features.step.columns import GREEDY_BELOW
from ascend_patches.features.step.options import Array, Options, rows_of
from ascend_patches.features.step.slots import Part
from ascend_patches.features.step.with_kernels import KernelRows, Marks
from ascend_patches.features.step.with_torch import TorchRows
from ascend_patches.patching import kept

_PATCH = "v2_step"
# What a slot's request asks for.
_SCORED, _EDITED, _PENALISED, _SEEDED, _CHOSEN_IDS, _FILTERED = 1, 2, 4, 8, 16, 32
# With draft tokens, vLLM sets so much aside for fp32 logits, and works in chunks.
_MOST_BYTES = 1 << 30
_is_rehearsal = False


@dataclass
class _State:
    asked: Array  # by slot
    steps: Array  # by slot: how many the torch back end has drawn for its request
    arguments: list[str]  # what this release's `apply_sampling_params` takes after the logits
    is_sharded: bool  # ranks then draw for different requests
    marks: Marks = field(default_factory=Marks)


class _WithoutFilters:
    """Sampling states that leave temperature, min-p, top-k and top-p to us."""

    def __init__(self, states: Any) -> None:
        self._states = states

    def __getattr__(self, name: str) -> Any:
        return getattr(self._states, name)

    @staticmethod
    def unchanged(logits: Tensor, *rows: Any, **more: Any) -> Tensor:
        return logits

    apply_temperature = apply_min_p = apply_top_k_top_p = apply_penalties = unchanged


def init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    config = kwargs.get("vllm_config", args[0] if args else None)
    parallel = getattr(config, "parallel_config", None)
    signature: inspect.Signature = inspect.signature(self.apply_sampling_params)
    _, *names = signature.parameters
    state = _State(
        np.zeros(len(self.sampling_states.seeds_set), np.uint8),
        np.zeros(len(self.sampling_states.seeds_set), np.uint64),
        [name for name in names if name != "skip_top_k_top_p"],
        getattr(parallel, "enable_batch_sharded_sampling", False),
    )
    kept.put(self, state)
    warm_up.run("v2", self.sampling_states.vocab_size, self.req_states.total_len.gpu.device)


def add_request(original: Any, self: Any, req_idx: int, *args: Any, **kwargs: Any) -> Any:
    result = original(self, req_idx, *args, **kwargs)
    if state := kept.find(self, _State):
        states, (bias, penalties, bad_words, *_) = self.sampling_states, _processors_of(self)
        thinking = getattr(self, "thinking_budget_state", None)
        is_thinking = thinking and thinking.enabled and thinking.use_thinking_budget[req_idx]
        is_edited = bias.use_logit_bias[req_idx] or bad_words.num_bad_words.np[req_idx]
        is_seeded = states.seeds_set[req_idx] and states.temperature.np[req_idx] >= GREEDY_BELOW
        has_filter = states.top_k.np[req_idx] < states.vocab_size or states.top_p.np[req_idx] < 1
        state.steps[req_idx] = 0
        state.asked[req_idx] = (
            _SCORED * bool(states.num_logprobs[req_idx] >= 0)
            + _EDITED * bool(is_edited or is_thinking)
            + _PENALISED * bool(penalties.use_penalty[req_idx])
            + _FILTERED * bool(has_filter)
            + _SEEDED * bool(is_seeded)
            + _CHOSEN_IDS * bool(self.logprob_token_ids_state.num_token_ids.np[req_idx])
        )
    return result


def rehearse(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The release must size its memory and compile for its own step, which any batch may need."""
    global _is_rehearsal
    before, _is_rehearsal = _is_rehearsal, True
    try:
        return original(*args, **kwargs)
    finally:
        _is_rehearsal = before


@handing_back.counted_apart
def call(original: Any, self: Any, logits: Tensor, input_batch: Any) -> Any:
    step = _Step(self, logits, input_batch)
    if reason := step.reason(input_batch.num_reqs) or step.no_gain():
        runtime.hand_back(_PATCH, reason)
        return original(self, logits, input_batch)
    drawn, tokens, found = step.sample(step.release)
    if not isinstance(drawn, KernelRows):
        step.count_up(input_batch.seq_lens.new_ones(input_batch.num_reqs))
    return step.output(tokens[:, None], found and LogprobsTensors(*found))


@handing_back.counted_apart
def call_with_drafts(
    original: Any, self: Any, logits: Tensor, input_batch: Any, draft_logits: Any = None
) -> Any:
    step, requests = _Step(self.sampler, logits, input_batch), input_batch.num_reqs
    starts, places = input_batch.cu_num_logits_np[: requests + 1], self.num_speculative_steps + 1
    reason = _other_rule(draft_logits)
    if reason := reason or step.reason(starts[-1]) or handing_back.reason_in(self) or step.excess():
        runtime.hand_back(_PATCH, reason)
        return original(self, logits, input_batch, draft_logits)

    def release(filtered: Tensor, _: Tensor) -> Tensor:
        """The seeded requests make a batch of their own, which has no options left to apply."""
        rejection, part = copy.copy(self), Part(input_batch, step.requests_with(_SEEDED))
        rejection.sampler = plain = _without_filters(self.sampler)
        plain.apply_sampling_params, plain.compute_nans = _WithoutFilters.unchanged, False
        plain.sampling_states.max_num_logprobs = lambda _: -1
        return part.by_row(original(rejection, filtered, part, None))

    drawn, _, found = step.sample(release)
    if isinstance(drawn, KernelRows):
        accepted = drawn.accept(input_batch.cu_num_logits[1:], requests, places, *step.counts)
    else:
        # A request's inputs are its last token, and then its draft tokens.
        accepted = drawn.accept(step.inputs(input_batch), starts, starts[:-1] + 1, places)
        step.count_up((accepted >= 0).sum(1, dtype=torch.int32))
    has_drafts = logits.shape[0] != requests
    logprobs = found and LogprobsTensors(*found, starts.tolist() if has_drafts else None)
    return step.output(rows.as_type(accepted, torch.int64), logprobs)


class _Step:
    state: _State
    counts: tuple[Tensor, Tensor]  # how many tokens each request has gained, and lost

    def __init__(self, sampler: Any, logits: Tensor, batch: Any) -> None:
        self.sampler, self.logits, self.batch = sampler, logits, batch

    def reason(self, row_count: int) -> str:
        sampler, state = self.sampler, kept.find(self.sampler, _State)
        if _is_rehearsal or state is None:
            return handing_back.START if _is_rehearsal else handing_back.BATCH
        states, slots = sampler.sampling_states, self.batch.idx_mapping_np
        self.state, self.asked = state, state.asked.take(slots)
        self.any, self.uses_kernels = (
            int(np.bitwise_or.reduce(self.asked)),
            rows.uses_kernels(states.vocab_size),
        )
        self.count = states.max_num_logprobs(slots) if self.any & _SCORED else None
        if self.any & _CHOSEN_IDS:
            return handing_back.LOGPROBS
        if len(_processors_of(sampler)) > 3:
            return handing_back.PROCESSOR
        if type(sampler) is not released.Sampler or state.is_sharded:
            return handing_back.OPTION if state.is_sharded else handing_back.OVERRIDE
        return handing_back.reason_in(sampler, states) or handing_back.reason_of(
            row_count, states.vocab_size, self.logits, self.count
        )

    def no_gain(self) -> str:
        return handing_back.no_gain(bool(self.any & _FILTERED), self.logits.shape[1])

    def excess(self) -> str:
        """The kernels hold only some rows in fp32."""
        count, vocab = self.logits.shape
        if count * vocab * 4 <= _MOST_BYTES:
            return ""
        is_whole = self.count is not None and rows.is_processed(self.sampler.logprobs_mode)
        if self.uses_kernels and not is_whole:
            lent = _PENALISED * v2_tables.may_lend()
            count = len(self.rows_with((_EDITED | _SEEDED | _PENALISED) - lent))
        return handing_back.MEMORY if count * vocab * 4 > _MOST_BYTES else ""

    def sample(self, release: rows.Release) -> tuple[Any, Tensor, rows.Logprobs | None]:
        runtime.count_call(_PATCH)
        self.nans = released.get_num_nans(self.logits) if self.sampler.compute_nans else None
        seeded = self.rows_with(_SEEDED) if self.any & _SEEDED else None
        is_mixed = self.any & _SCORED and not np.bitwise_and.reduce(self.asked) & _SCORED
        scored = self.rows_with(_SCORED) if is_mixed else self.count is not None
        drawn = (
            self._for_kernels(seeded, scored)
            if self.uses_kernels
            else self._for_torch(seeded, scored)
        )
        mode = self.sampler.logprobs_mode
        return drawn, *rows.sample(drawn, None if seeded is None else release, self.count, mode)

    def release(self, filtered: Tensor, seeded: Tensor) -> Tensor:
        batch, states = self.batch, self.sampler.sampling_states
        tokens: Tensor = released.gumbel_sample(
            filtered, batch.idx_mapping[seeded], states.temperature.gpu, states.seeds.gpu,
            batch.positions[batch.logits_indices[seeded]], **noise_arguments(),
        )  # fmt: skip
        return tokens

    def requests_with(self, asked: int) -> Array:
        return np.flatnonzero(self.asked & asked)

    def rows_with(self, asked: int) -> Array:
        requests, is_plain = self.requests_with(asked), len(self.asked) == self.logits.shape[0]
        return requests if is_plain else rows_of(requests, self.batch.cu_num_logits_np)

    def inputs(self, batch: Any) -> Tensor:
        from vllm.v1.worker.gpu.spec_decode import rejection_sampler

        inputs: Tensor
        # From vLLM 0.31, draft tokens that follow a prefill are placeholders, and are marked so.
        if hasattr(rejection_sampler, "gather_draft_sampled"):
            inputs, _ = rejection_sampler.gather_draft_sampled(
                batch.input_ids, batch.positions, batch.logits_indices, batch.expanded_idx_mapping,
                batch.expanded_local_pos, self.sampler.req_states.prefill_len.gpu,
            )  # fmt: skip
        else:
            inputs = batch.input_ids[batch.logits_indices]
        return inputs

    def count_up(self, sampled: Tensor) -> None:
        batch, prefills = self.batch, self.sampler.req_states.prefill_len.gpu
        self.counts = released.get_num_sampled_and_rejected(
            sampled, batch.seq_lens, batch.cu_num_logits, batch.idx_mapping, prefills
        )

    def output(self, tokens: Tensor, logprobs: Any) -> Any:
        return released.SamplerOutput(tokens, logprobs, self.nans, *self.counts)

    def _for_kernels(self, seeded: Array | None, scored: Array | bool) -> KernelRows:
        batch, sampler, logits = self.batch, self.sampler, self.logits
        states, penalties, requests = (
            sampler.sampling_states,
            sampler.penalties_state,
            batch.num_reqs,
        )
        tables = v2_tables.lend(penalties) if self.any & _PENALISED else None
        edits = self.any & (_EDITED if tables else _EDITED | _PENALISED)
        marks = Marks(int(scored is True))
        part = Part(batch, self.requests_with(edits)) if edits else None
        if part or seeded is not None or not isinstance(scored, bool):
            by_request = (self.asked & _SCORED).astype(np.int32)
            if part:
                by_request[part.requests] += 2 + 2 * part.cu_num_logits_np[:-1]
            marks = self.state.marks = self.state.marks.renewed(by_request, seeded, logits.device)
        table = logits.new_empty((logits.shape[0], columns.WIDTH), dtype=torch.float32)
        drawn = KernelRows(logits, table, torch.int64, marks, self._options, seeded, scored)
        self.counts = batch.seq_lens.new_empty(requests), batch.seq_lens.new_empty(requests)
        drawn.describe(
            "describe_v2", requests,
            states.temperature.gpu, states.top_k.gpu, states.top_p.gpu, states.min_p.gpu,
            penalties.repetition_penalty.gpu, penalties.frequency_penalty.gpu,
            penalties.presence_penalty.gpu, states.seeds.gpu, batch.idx_mapping,
            batch.cu_num_logits, batch.logits_indices, batch.positions, batch.input_ids,
            batch.seq_lens, sampler.req_states.prefill_len.gpu, *self.counts,
            more=(int(tables is not None),),
        )  # fmt: skip
        drawn.penalties = tables
        if part:
            drawn.edited = self._edited(logits.index_select(0, part.rows), part, not tables).float()
        return drawn

    def _for_torch(self, seeded: Array | None, scored: Array | bool) -> TorchRows:
        logits, has_edits = self.logits, self.any & (_EDITED | _PENALISED)
        edited = self._edited(logits, self.batch, True) if has_edits else logits
        return TorchRows(
            logits, edited, torch.int64, self._uniforms, self._options(), seeded, scored
        )

    def _edited(self, logits: Tensor, batch: Any, with_penalties: bool) -> Tensor:
        """The release's own methods, so each patch of theirs keeps its toggle."""
        editor, penalties = _without_filters(self.sampler), self.sampler.penalties_state
        if not with_penalties:
            editor.penalties_state = editor.sampling_states
            editor.logits_processors = [p for p in _processors_of(editor) if p is not penalties]
        others = {
            "pos": lambda: batch.positions[batch.logits_indices],
            "input_ids": lambda: self.inputs(batch),
            "seq_lens_upper_bound_np": lambda: batch.seq_lens_cpu_upper_bound.numpy(),
        }
        arguments = (
            others[n]() if n in others else getattr(batch, n) for n in self.state.arguments
        )
        lent = kept.of(penalties, v2_tables.Lent)
        if self.any & _PENALISED and with_penalties:
            # A longer history is in its prefill, and its token is discarded.
            longest = batch.seq_lens_cpu_upper_bound.numpy()[: batch.num_reqs].max()
            lent.bounds = (
                int(longest),
                int(np.diff(batch.cu_num_logits_np[: batch.num_reqs + 1]).max()) - 1,
            )
        try:
            edited: Tensor = editor.apply_sampling_params(logits, *arguments)
        finally:
            lent.bounds = None
        return edited

    def _options(self) -> Options:
        states, slots = self.sampler.sampling_states, self.batch.idx_mapping_np
        by_slot = Options(states.temperature.np, states.top_k.np, states.top_p.np, states.min_p.np)
        return by_slot.of_rows(slots.repeat(np.diff(self.batch.cu_num_logits_np[: len(slots) + 1])))

    def _uniforms(self, count: int) -> Array:
        """From the slots' seeds, as the release's. Only the device knows a row's position."""
        slots = self.batch.idx_mapping_np
        seeds = self.sampler.sampling_states.seeds.np[slots]
        self.state.steps[slots] += np.uint64(1)
        key = [int(seeds.view(np.uint64).sum()), int(self.state.steps[slots].sum())]
        return np.random.default_rng(key).random(count, np.float32) * np.float32(with_torch.MOST)


def _other_rule(draft_logits: Tensor | None) -> str:
    if draft_logits is not None:
        return handing_back.DRAFT_PROBABILITIES
    return handing_back.OPTION if verifies_by_entropy() else ""


def _processors_of(sampler: Any) -> list[Any]:
    """Bias, penalties and bad words, and then a user's own."""
    listed: list[Any] | None = sampler.__dict__.get("logits_processors")
    return listed or [sampler.logit_bias_state, sampler.penalties_state, sampler.bad_words_state]


def _without_filters(sampler: Any) -> Any:
    editor = copy.copy(sampler)
    editor.sampling_states = _WithoutFilters(sampler.sampling_states)
    return editor
