"""The V1 samplers' entries."""

import dataclasses
import operator
import weakref
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors, SamplerOutput

from ascend_patches.core import runtime
from ascend_patches.device.tensors import upload_all
from ascend_patches.features.history.v1 import strengths_of
from ascend_patches.features.step import columns, handing_back, rows, warm_up, with_torch
from ascend_patches.features.step.options import Array, Options, rows_of
from ascend_patches.features.step.with_kernels import KernelRows, Marks
from ascend_patches.features.step.with_torch import TorchRows
from ascend_patches.patching import kept

_PATCH = "v1_step"
# Where each of vLLM's own processors keeps the requests that it edits.
_REQUESTS_OF = {
    "LogitBiasLogitsProcessor": "biases",
    "MinTokensLogitsProcessor": "min_toks",
    "ThinkingTokenBudgetLogitsProcessor": "_state",
}


class _Origin(NamedTuple):
    """Rides on the metadata that a batch made. A model may give it other options afterwards."""

    batch: Any  # a weak reference
    options: tuple[Tensor | None, ...]


def make_sampling_metadata(original: Any, self: Any) -> Any:
    metadata = original(self)
    kept.put(metadata, _Origin(weakref.ref(self), _tensors_of(metadata)))
    if not (hasattr(self, "sampling_metadata") or self.is_pooling_model):  # it is being built
        warm_up.run("v1", self.vocab_size, self.temperature.device)
    return metadata


@handing_back.counted_apart
def forward(
    original: Any, self: Any, logits: Tensor, sampling_metadata: Any, *args: Any, **kwargs: Any
) -> Any:
    if args or kwargs:  # a part of a step that the release's rejection sampler has
        return original(self, logits, sampling_metadata, *args, **kwargs)
    step = _Step(self, sampling_metadata, logits)
    has_filter = sampling_metadata.top_k is not None or sampling_metadata.top_p is not None
    if reason := step.reason() or handing_back.no_gain(has_filter, logits.shape[1]):
        runtime.hand_back(_PATCH, reason)
        return original(self, logits, sampling_metadata)
    _, tokens, found = step.sample()
    return SamplerOutput(tokens[:, None], found and LogprobsTensors(*found))


@handing_back.counted_apart
def forward_with_drafts(
    original: Any,
    self: Any,
    metadata: Any,
    draft_probs: Any,
    logits: Tensor,
    sampling_metadata: Any,
) -> Any:
    step = _DraftStep(self.sampler, sampling_metadata, logits)
    step.rejection, step.drafts, step.verify = self, metadata, original
    if reason := step.reason() if draft_probs is None else handing_back.DRAFT_PROBABILITIES:
        runtime.hand_back(_PATCH, reason)
        return original(self, metadata, draft_probs, logits, sampling_metadata)
    drawn, _, found = step.sample()
    places = metadata.max_spec_len + 1
    if isinstance(drawn, KernelRows):
        accepted = drawn.accept(metadata.cu_num_sampled_tokens, step.requests, places)
    else:
        first_drafts = step.starts[:-1] - np.arange(step.requests)
        accepted = drawn.accept(metadata.draft_token_ids, step.starts, first_drafts, places)
    if not found:
        return SamplerOutput(accepted, None)
    by_place = (step.starts[:-1, None] + np.arange(places)).clip(max=len(logits) - 1)
    (picks,) = upload_all(logits.device, by_place.ravel())
    return SamplerOutput(accepted, LogprobsTensors(*(p.index_select(0, picks) for p in found)))


class _Step:
    """With one row a request."""

    batch: Any

    def __init__(self, sampler: Any, metadata: Any, logits: Tensor) -> None:
        self.sampler, self.metadata, self.logits = sampler, metadata, logits
        self.edited: set[int] = set()  # requests, but for those that only have penalties
        self.min_p: Any = None

    def reason(self) -> str:
        metadata, origin = self.metadata, kept.find(self.metadata, _Origin)
        self.batch = origin and origin.batch()
        if origin is None or self.batch is None:
            return handing_back.BATCH
        # The torch back end and the audit have the options from the host.
        if any(map(operator.is_not, origin.options, _tensors_of(metadata))):
            return handing_back.BATCH
        self.requests = self.batch.num_reqs
        if getattr(metadata, "logprob_token_ids", None):
            return handing_back.LOGPROBS
        for processor in metadata.logitsprocs.all:
            name = type(processor).__name__ if type(processor).__module__[:5] == "vllm." else ""
            if name == "MinPLogitsProcessor":
                self.min_p = processor if processor.min_p_count else None
            elif name in _REQUESTS_OF:
                self.edited.update(getattr(processor, _REQUESTS_OF[name]))
            else:
                return handing_back.PROCESSOR
        count = metadata.max_num_logprobs
        return (
            self._reason_in_samplers()
            or handing_back.reason_of(self.row_count(), self.batch.vocab_size, self.logits, count)
            or self._reason_in_settings(_ascend_config(self.sampler))
        )

    def sample(self) -> tuple[Any, Tensor, rows.Logprobs | None]:
        runtime.count_call(_PATCH)
        metadata, batch = self.metadata, self.batch
        self.edited.update(metadata.bad_words_token_ids)
        if thinking := getattr(metadata, "thinking_budget_state_holder", None):
            self.edited.update(thinking._state)
        if metadata.allowed_token_ids_mask is not None:
            self.edited.update(range(self.requests))
        self.seeded = np.array(sorted(metadata.generators)) if metadata.generators else None
        count, scored = metadata.max_num_logprobs, None
        if count is not None and 0 < len(batch.num_logprobs) < self.requests:
            scored = np.array(sorted(batch.req_id_to_index[name] for name in batch.num_logprobs))
        is_edited = bool(self.edited) or not metadata.no_penalties
        seeded_rows = None if self.seeded is None else self.rows_of(self.seeded)
        scored_rows = count is not None if scored is None else self.rows_of(scored)
        drawn: rows.Rows
        if rows.uses_kernels(batch.vocab_size):
            marks = self._marks(scored, seeded_rows)
            drawn = self._for_kernels(marks, seeded_rows, scored_rows)
            if is_edited:
                self.edit(drawn.widened())
        else:
            edited = self.edited_copy() if is_edited else self.logits
            drawn = TorchRows(
                self.logits, edited, torch.int32, self._uniforms, self._options(), seeded_rows,
                scored_rows,
            )  # fmt: skip
        release = None if self.seeded is None else self.release
        return drawn, *rows.sample(drawn, release, count, self.sampler.logprobs_mode)

    def row_count(self) -> int:
        return int(self.requests)

    def rows_of(self, requests: Array) -> Array:
        return requests

    def draft_tensors(self, spare: Tensor) -> tuple[Tensor, Tensor]:
        return spare, spare

    def edit(self, logits: Tensor) -> None:
        """The release's own methods, so each patch of theirs keeps its toggle."""
        self._process(logits)

    def edited_copy(self) -> Tensor:
        keeps_raw = self.metadata.max_num_logprobs is not None
        self.edit(edited := self.logits.to(torch.float32, copy=keeps_raw))
        return edited

    def release(self, filtered: Tensor, seeded: Tensor) -> Tensor:
        tokens: Tensor = self.sampler.topk_topp_sampler(filtered, self.generators(), None, None)[0]
        return tokens

    def generators(self) -> dict[int, torch.Generator]:
        return dict(enumerate(own for _, own in sorted(self.metadata.generators.items())))

    def _process(self, logits: Tensor, follows_drafts: bool = False) -> None:
        _keep(logits, self.sampler.apply_logits_processors(logits, self.metadata, follows_drafts))

    def _reason_in_samplers(self) -> str:
        return handing_back.reason_in(self.sampler, self.sampler.topk_topp_sampler)

    def _reason_in_settings(self, config: Any) -> str:
        # Noise that the release has drawn ahead is for the whole batch.
        is_ahead = self.metadata.generators and getattr(config, "enable_async_exponential", False)
        is_sharded = getattr(config, "enable_reduce_sample", False)
        return handing_back.OPTION if is_ahead or is_sharded else ""

    def _options(self) -> Options:
        batch, count = self.batch, self.requests
        min_p = self.min_p.min_p_cpu if self.min_p else np.zeros(count, np.float32)
        options: Options = Options(batch.temperature_cpu, batch.top_k_cpu, batch.top_p_cpu, min_p)
        return options.of_rows(self.requests_by_row())

    def requests_by_row(self) -> Array:
        return np.arange(self.requests)

    def _uniforms(self, count: int) -> Tensor | Array:
        if runtime.profile.name == "310p":
            return with_torch.host_uniforms(count)
        return self.logits.new_empty(count, dtype=torch.float32).uniform_(0, with_torch.MOST)

    def _marks(self, scored: Array | None, seeded_rows: Array | None) -> Marks:
        all_scored = int(scored is None and self.metadata.max_num_logprobs is not None)
        if scored is None and seeded_rows is None and len(self.edited) in (0, self.requests):
            return Marks(all_scored + 2 * bool(self.edited))
        marks = np.full(self.requests, all_scored, np.int32)
        marks[[] if scored is None else scored] = 1
        marks[list(self.edited)] += 2
        last = kept.of(self.sampler, Marks)
        return kept.put(self.sampler, last.renewed(marks, seeded_rows, self.logits.device))

    def _for_kernels(self, marks: Marks, seeded: Array | None, scored: Array | bool) -> KernelRows:
        metadata, logits = self.metadata, self.logits
        make = torch.empty if metadata.all_greedy else torch.rand
        table = make((logits.shape[0], columns.WIDTH), dtype=torch.float32, device=logits.device)
        drawn = KernelRows(logits, table, torch.int32, marks, self._options, seeded, scored)
        options = (*_tensors_of(metadata), self.min_p and self.min_p.min_p)
        given = sum(1 << nth for nth, option in enumerate(options) if option is not None)
        spares = (table, drawn.spare, table, table)
        drawn.describe(
            "describe_v1", self.requests,
            *(spare if own is None else own for own, spare in zip(options, spares, strict=True)),
            *((table,) * 3 if metadata.no_penalties else strengths_of(metadata)),
            *self.draft_tensors(drawn.spare),
            more=(given + 16 * (not metadata.no_penalties), logits.shape[1]),
        )  # fmt: skip
        return drawn


class _DraftStep(_Step):
    """With a row for each draft token of a request, and one more."""

    rejection: Any
    drafts: Any
    verify: Any  # the release's own step

    @cached_property
    def starts(self) -> Array:
        return np.cumsum([-1, *self.drafts.num_draft_tokens]) + np.arange(1, self.requests + 2)

    def row_count(self) -> int:
        is_whole = len(self.drafts.num_draft_tokens) == self.requests
        count = self.drafts.draft_token_ids.shape[0]
        return int(self.requests + count) if is_whole and count else 0

    def rows_of(self, requests: Array) -> Array:
        return rows_of(requests, self.starts)

    def requests_by_row(self) -> Array:
        return np.arange(self.requests).repeat(np.diff(self.starts))

    def draft_tensors(self, spare: Tensor) -> tuple[Tensor, Tensor]:
        return self.drafts.cu_num_sampled_tokens, self.drafts.draft_token_ids

    def edit(self, logits: Tensor) -> None:
        """It holds all draft tokens' rows, and then each request's last."""
        of_drafts, last = logits.tensor_split([len(logits) - self.requests])
        self._process(last, True)
        _keep(
            of_drafts, self.rejection.apply_logits_processors(of_drafts, self.metadata, self.drafts)
        )

    def edited_copy(self) -> Tensor:
        last = self.starts[1:] - 1
        order = np.concatenate([np.delete(np.arange(len(self.logits)), last), last])
        regrouped, back = upload_all(self.logits.device, order, order.argsort())
        self.edit(edited := self.logits.index_select(0, regrouped).float())
        return edited.index_select(0, back)

    def release(self, filtered: Tensor, seeded: Tensor) -> Tensor:
        """The seeded requests make a batch of their own, which has no options left to apply."""
        assert self.seeded is not None
        counts = [self.drafts.num_draft_tokens[request] for request in self.seeded]
        if not any(counts):
            return super().release(filtered, seeded)
        sizes, ends = np.array(counts) + 1, np.array(list(accumulate(counts)))
        firsts = np.array([0, *accumulate(self.drafts.num_draft_tokens)])
        is_said, last = np.arange(sizes.max()) < sizes[:, None], sizes.cumsum() - 1
        arrays = (ends, last + 1, np.delete(np.arange(sizes.sum()), last), last)
        own, said, ones, *indices = upload_all(
            filtered.device, rows_of(self.seeded, firsts), np.flatnonzero(is_said),
            np.ones(len(counts), np.float32), *(array.astype(np.int32) for array in arrays),
        )  # fmt: skip
        tokens = self.drafts.draft_token_ids.index_select(0, own)
        drafts = type(self.drafts)(tokens, counts, *indices, self.drafts.logits_indices)
        idle = dict.fromkeys(("top_k", "top_p", "max_num_logprobs", "allowed_token_ids_mask"))
        plain = dataclasses.replace(
            self.metadata, temperature=ones, all_greedy=False, all_random=True, no_penalties=True,
            generators=self.generators(), bad_words_token_ids={},
            logitsprocs=type(self.metadata.logitsprocs)(), **idle,
        )  # fmt: skip
        plain.thinking_budget_state_holder = None
        output = self.verify(self.rejection, drafts, None, filtered, plain)
        drawn: Tensor = output.sampled_token_ids.flatten().index_select(0, said)
        return drawn

    def _reason_in_samplers(self) -> str:
        return super()._reason_in_samplers() or handing_back.reason_in(self.rejection)

    def _reason_in_settings(self, config: Any) -> str:
        # vLLM 0.13 wants the logprobs of accepted tokens alone, which takes a wait for the device.
        if self.metadata.max_num_logprobs is not None and not hasattr(LogprobsTensors, "filter"):
            return handing_back.LOGPROBS
        rules = getattr(config, "rejection_sampler_config", None)
        has_rule = rules and (rules.enable_block_verify or rules.enable_entropy_verify)
        return handing_back.OPTION if has_rule else super()._reason_in_settings(config)


def _keep(logits: Tensor, edited: Tensor) -> None:
    if edited is not logits:
        logits.copy_(edited)


def _tensors_of(metadata: Any) -> tuple[Tensor | None, ...]:
    return metadata.temperature, metadata.top_k, metadata.top_p


def _ascend_config(sampler: Any) -> Any:
    if not type(sampler).__module__.startswith("vllm_ascend."):
        return None
    from vllm_ascend.ascend_config import get_ascend_config

    return get_ascend_config()
