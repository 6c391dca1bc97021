"""The V1 samplers' entries. A batch that the plan does not cover goes to the original."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors, SamplerOutput

from ascend_patches.device.tensors import upload
from ascend_patches.features.history.v2 import _logits_dtypes
from ascend_patches.features.step import ops, plan, stepping_aside, warm_up
from ascend_patches.features.step.ops import drafts, logprobs
from ascend_patches.features.step.plan import Array, Options, Plan
from ascend_patches.patching import kept

_RELEASED = ("vllm.", "vllm_ascend.")
# Where each of vLLM's own processors keeps its requests.
_REQUESTS_OF = {
    "MinPLogitsProcessor": "min_p_count",
    "LogitBiasLogitsProcessor": "biases",
    "MinTokensLogitsProcessor": "min_toks",
    "ThinkingTokenBudgetLogitsProcessor": "_state",
}


class _WithDrafts(NamedTuple):
    plan: Plan
    layout: drafts.Layout
    # To process them, vLLM wants the draft tokens' rows first and then each request's last.
    regrouped: Tensor | None
    back: Tensor | None


@dataclass
class _Batch:
    """What the host knows. It rides on the metadata, which vLLM makes anew as the batch changes."""

    temperature: Array
    top_k: Array
    top_p: Array
    vocab: int
    plain: list[Plan | None] = field(default_factory=list)
    counts: list[int] | None = None
    with_drafts: _WithDrafts | None = None


def make_sampling_metadata(original: Any, self: Any) -> Any:
    metadata, count = original(self), self.num_reqs
    options = (self.temperature_cpu, self.top_k_cpu, self.top_p_cpu)
    temperature, top_k, top_p = (option[:count].copy() for option in options)
    kept.put(metadata, _Batch(temperature, top_k, top_p, self.vocab_size))
    if not hasattr(self, "sampling_metadata"):  # the batch is being built
        warm_up.run(self.vocab_size, _logits_dtypes(), torch.int32, self.temperature.device)
    return metadata


def forward(
    original: Any, self: Any, logits: Tensor, sampling_metadata: Any, *args: Any, **kwargs: Any
) -> Any:
    metadata = sampling_metadata
    batch: _Batch | None = None if args or kwargs else _batch_of(logits, metadata)
    if batch and not batch.plain:
        batch.plain.append(_plain_plan(self, batch, metadata, logits.device))
    planned: Plan | None = batch.plain[0] if batch else None
    if not (planned and planned.rows == logits.shape[0]):
        return original(self, logits, metadata, *args, **kwargs)
    count, processed, left, filtered = metadata.max_num_logprobs, logits, None, None
    if _edits(metadata) or any(map(_is_active, metadata.logitsprocs.non_argmax_invariant)):
        processed = logits.to(torch.float32, copy=count is not None)
        processed = self.apply_logits_processors(processed, metadata, False)
    if planned.left_rows is not None:
        left, filtered = _released_draw(self, processed, metadata, planned)
    tokens = ops.sample(processed, planned, torch.int32, left)
    if count is None:
        return SamplerOutput(tokens[:, None], None)
    found = ops.score(logits, processed, planned, tokens, count, self.logprobs_mode, filtered)
    return SamplerOutput(tokens[:, None], LogprobsTensors(*found))


def forward_with_drafts(
    original: Any,
    self: Any,
    metadata: Any,
    draft_probs: Any,
    logits: Tensor,
    sampling_metadata: Any,
) -> Any:
    sampling, count = sampling_metadata, sampling_metadata.max_num_logprobs
    step: _WithDrafts | None = None
    batch: _Batch | None = _batch_of(logits, sampling) if draft_probs is None else None
    # vLLM 0.13 wants the logprobs of accepted tokens alone, which takes a wait for the device.
    if count is not None and not hasattr(LogprobsTensors, "filter"):
        batch = None
    if batch and not any(map(_is_active, sampling.logitsprocs.all)):
        if batch.counts != metadata.num_draft_tokens:
            batch.counts = list(metadata.num_draft_tokens)
            batch.with_drafts = _plan_with_drafts(self, batch, sampling, logits.device)
        step = batch.with_drafts
    if not (step and step.plan.rows == logits.shape[0]):
        return original(self, metadata, draft_probs, logits, sampling)
    processed, mode = logits, self.sampler.logprobs_mode
    if step.regrouped is not None:
        processed = logits[step.regrouped].float()
        of_drafts, last = processed.tensor_split([len(metadata.draft_token_ids)])
        # A copy onto itself costs nothing, and that is what processors return.
        last.copy_(self.sampler.apply_logits_processors(last, sampling, True))
        of_drafts.copy_(self.apply_logits_processors(of_drafts, sampling, metadata))
    drawn = ops.sample(processed, step.plan, torch.int32)
    tokens = drawn if step.back is None else drawn[step.back]
    accepted = drafts.accept(tokens, metadata.draft_token_ids, step.layout)
    if count is None:
        return SamplerOutput(accepted, None)
    rows = step.layout.rows.flatten()
    if step.back is not None and mode.startswith("processed"):
        tokens, rows = drawn, step.back[rows]
    found = ops.score(logits, processed, step.plan, tokens, count, mode)
    return SamplerOutput(accepted, LogprobsTensors(*(part[rows] for part in found)))


def _batch_of(logits: Tensor, metadata: Any) -> _Batch | None:
    batch: _Batch | None = kept.find(metadata, _Batch)
    if batch is None or logits.shape[1] != batch.vocab or not logits.shape[0]:
        return None
    count, thinking = (
        metadata.max_num_logprobs,
        getattr(metadata, "thinking_budget_state_holder", None),
    )
    if getattr(metadata, "logprob_token_ids", None) or (
        thinking and thinking.has_tracked_requests()
    ):
        return None
    return batch if count is None or logprobs.serves(count, batch.vocab) else None


def _edits(metadata: Any) -> bool:
    masks = metadata.allowed_token_ids_mask is not None
    return masks or not metadata.no_penalties or bool(metadata.bad_words_token_ids)


def _is_active(processor: Any) -> bool:
    """A processor that is not vLLM's own may always be."""
    return bool(getattr(processor, _REQUESTS_OF.get(type(processor).__name__, ""), True))


def _ascend_config(sampler: Any) -> Any:
    if not type(sampler).__module__.startswith("vllm_ascend."):
        return None
    from vllm_ascend.ascend_config import get_ascend_config

    return get_ascend_config()


def _options_of(sampler: Any, batch: _Batch, metadata: Any) -> Options | None:
    """Return None where the server is set up to draw in another way."""
    if (
        not type(sampler).__module__.startswith(_RELEASED)
        or stepping_aside.is_needed()
        or getattr(sampler, "use_fp64_gumbel", False)
        or getattr(_ascend_config(sampler), "enable_reduce_sample", False)
    ):
        return None
    count = len(batch.top_k)
    min_p, seeded = np.zeros(count, np.float32), np.zeros(count, bool)
    seeded[list(metadata.generators)] = True
    for processor in metadata.logitsprocs.argmax_invariant:
        if type(processor).__name__ != "MinPLogitsProcessor":
            return None
        if processor.min_p_count:
            min_p = processor.min_p_cpu[:count]
    return Options(batch.temperature, batch.top_k, batch.top_p, min_p, seeded)


def _mode(sampler: Any, metadata: Any) -> str:
    return "" if metadata.max_num_logprobs is None else str(sampler.logprobs_mode)


def _plain_plan(sampler: Any, batch: _Batch, metadata: Any, device: torch.device) -> Plan | None:
    options = _options_of(sampler, batch, metadata)
    planned = plan.make(options, batch.vocab, device, _mode(sampler, metadata)) if options else None
    if options and planned and planned.left_rows is not None:
        # The release's min-p, and noise that it draws ahead, are for the whole batch.
        draws_ahead = getattr(_ascend_config(sampler), "enable_async_exponential", False)
        if draws_ahead or options.min_p[planned.left].any():
            return None
    return planned


def _released_draw(sampler: Any, logits: Tensor, metadata: Any, planned: Plan) -> Any:
    """A seeded row keeps its tokens, since the release draws it as it would in any batch.

    Return the tokens and, in a processed mode, their rows.
    """
    assert planned.left is not None
    rows, generators = planned.left_rows, metadata.generators
    own = {n: generators[row] for n, row in enumerate(planned.left.tolist()) if row in generators}
    k, p = (None if limit is None else limit[rows] for limit in (metadata.top_k, metadata.top_p))
    scaled = sampler.apply_temperature(logits[rows].float(), metadata.temperature[rows], True)
    return sampler.topk_topp_sampler(scaled, own, k, p)


def _plan_with_drafts(
    rejection: Any, batch: _Batch, metadata: Any, device: torch.device
) -> _WithDrafts | None:
    rules = getattr(_ascend_config(rejection.sampler), "rejection_sampler_config", None)
    options, counts = _options_of(rejection.sampler, batch, metadata), np.array(batch.counts)
    if (
        not (options and counts.any() and len(counts) == len(batch.top_k))
        or not type(rejection).__module__.startswith(_RELEASED)
        or getattr(rejection, "synthetic_mode", False)
        or getattr(rejection, "use_fly", False)
        or (rules and (rules.enable_block_verify or rules.enable_entropy_verify))
    ):
        return None
    requests, regrouped, back = np.arange(len(counts)).repeat(counts + 1), None, None
    if _edits(metadata):
        last = (counts + 1).cumsum() - 1
        order = np.concatenate([np.delete(np.arange(len(requests)), last), last])
        requests = requests[order]
        regrouped, back = upload(np.stack([order, order.argsort()]), device)
    mode = _mode(rejection.sampler, metadata)
    planned = plan.make(options.of_rows(requests), batch.vocab, device, mode)
    if not planned or planned.left_rows is not None:
        return None
    layout = drafts.layout(counts, counts.cumsum() - counts, counts.max() + 1, device)
    return _WithDrafts(planned, layout, regrouped, back)
