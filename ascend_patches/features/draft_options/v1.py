"""vLLM's own processors serve each request's last row. These serve its draft tokens' rows."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_patches.core import runtime
from ascend_patches.device.tensors import get_columns, put_columns, upload
from ascend_patches.patching import kept


class _Biases(NamedTuple):
    """They stand until the processor's biases or the counts of draft tokens change."""

    source: Tensor
    counts: list[int]
    columns: Tensor  # [rows, most biases], padded with -1
    values: Tensor


def let_through(original: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """Not a `replace`, which costs more, since this runs for every request."""

    @functools.wraps(original)
    def validate_spec_decode(self: Any, speculative_config: Any) -> None:
        """The original would refuse these two options. Its other checks stay."""
        if speculative_config and (self.min_p or self.logit_bias):
            runtime.count_call("draft_options")
            self = copy.copy(self)
            self.min_p, self.logit_bias = 0.0, None
        original(self, speculative_config)

    return validate_spec_decode


def build_logitsprocs(original: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
    from vllm.v1.sample.logits_processor import LogitBiasLogitsProcessor, MinPLogitsProcessor

    processors = original(vllm_config, *args, **kwargs)
    if vllm_config.speculative_config:
        processors.non_argmax_invariant.append(LogitBiasLogitsProcessor(vllm_config, *args[:2]))
        processors.argmax_invariant.append(MinPLogitsProcessor(vllm_config, *args[:2]))
    return processors


def process_drafts(
    original: Any, self: Any, logits: Tensor, sampling_metadata: Any, metadata: Any
) -> Tensor:
    """In vLLM's order, the bias comes before the penalties, and min-p after everything."""
    processors, counts = sampling_metadata.logitsprocs, metadata.num_draft_tokens
    for processor in processors.non_argmax_invariant:
        if getattr(processor, "biases", None) and len(logits):
            biases = _biases_of(processor, counts, logits.device)
            before = get_columns(logits, biases.columns.clamp(min=0))
            put_columns(logits, biases.columns, before + biases.values)
    logits = original(self, logits, sampling_metadata, metadata)
    for processor in processors.argmax_invariant:
        if getattr(processor, "min_p_count", 0) and not sampling_metadata.all_greedy:
            # The temperature is yet to be applied. A greedy request's is not positive.
            gaps = processor.min_p.log() * sampling_metadata.temperature.clamp(min=1e-5)[:, None]
            requests = upload(np.arange(len(counts)).repeat(counts), logits.device)
            logits.masked_fill_(logits < logits.amax(1, keepdim=True) + gaps[requests], -torch.inf)
    return logits


def _biases_of(processor: Any, counts: list[int], device: torch.device) -> _Biases:
    known = kept.find(processor, _Biases)
    if known and known.source is processor.bias_tensor and known.counts == counts:
        return known
    shape = len(counts), max(map(len, processor.biases.values()))
    columns, values = np.full(shape, -1), np.zeros(shape, np.float32)
    for request, its in processor.biases.items():
        columns[request, : len(its)], values[request, : len(its)] = list(its), list(its.values())
    by_row = (upload(table.repeat(counts, 0), device) for table in (columns, values))
    return kept.put(processor, _Biases(processor.bias_tensor, list(counts), *by_row))
