"""`min_tokens` in the V1 runner's logits processor, which knows of no grammar and no bonus row."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from torch import Tensor

from ascend_patches.features.min_tokens import ops
from ascend_patches.patching import kept


@dataclass
class _Drafts:
    """Kept by the processor, under speculative decoding."""

    most: int
    by_row: Sequence[list[int]] = ()


@dataclass
class _Lagging:
    """An output that may end in placeholders for draft tokens that are yet to be rejected."""

    tokens: list[int]
    most_drafts: int

    def __len__(self) -> int:
        return max(len(self.tokens) - self.most_drafts, 0)


def build_logitsprocs(original: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
    from vllm.v1.sample.logits_processor import MinTokensLogitsProcessor

    processors = original(vllm_config, *args, **kwargs)
    if vllm_config.speculative_config:
        if _processor_in(processors) is None:  # before 0.17
            made = MinTokensLogitsProcessor(vllm_config, *args[:2])
            processors.non_argmax_invariant.append(made)
        most_drafts = vllm_config.speculative_config.num_speculative_tokens
        kept.put(_processor_in(processors), _Drafts(most_drafts))
    return processors


def add_request(original: Any, self: Any, request: Any) -> Any:
    ops.drop_strays(request.sampling_params, self.vocab_size)
    processor = _processor_in(self.logitsprocs)
    if processor and (drafts := kept.find(processor, _Drafts)):
        drafts.by_row = self.spec_token_ids
    return original(self, request)


def list_outputs(original: Any, self: Any) -> Any:
    """Async scheduling corrects the length of an output only if the metadata lists it."""
    metadata, processor = original(self), _processor_in(self.logitsprocs)
    if processor and kept.find(processor, _Drafts) and processor.min_toks:
        metadata.output_token_ids = self.req_output_token_ids
    elif processor and metadata.output_token_ids and self.sampled_token_ids_cpu is None:
        for row in processor.min_toks:
            _keep_length(metadata.output_token_ids[row])
    return metadata


def _keep_length(output: list[int]) -> None:
    """An output that was not listed holds a -1 for each step, and vLLM would fold them into one.

    No option of this request reads its tokens, or it would have been listed. So any id will do.
    """
    place = len(output) - 1
    while place >= 0 and output[place] == -1:
        output[place] = 0
        place -= 1


def make_entry(original: Any, params: Any, *args: Any) -> Any:
    entry = original(params, *args)
    return entry and (*entry[:2], ops.stops_of(params), *entry[3:])


def update_state(original: Any, self: Any, batch_update: Any) -> None:
    """vLLM forgets a request once its output is long enough, placeholders included."""
    original(self, batch_update)
    if batch_update and (drafts := kept.find(self, _Drafts)):
        for row, (least, output, *rest) in self.min_toks.items():
            if isinstance(output, list):
                self.min_toks[row] = (least, _Lagging(output, drafts.most), *rest)


def apply(original: Any, self: Any, logits: Tensor) -> Tensor:
    """One row a request, which follows all of its draft tokens."""
    entries = self.min_toks
    if drafts := kept.find(self, _Drafts):
        due = [row for row in entries if len(drafts.by_row[row]) < _missing(entries[row])]
    elif any(isinstance(entry[2], ops.LastResort) for entry in entries.values()):
        due = list(entries)
    else:
        return original(self, logits)
    ops.ban(logits, {row: entries[row][2] for row in due})
    return logits


def apply_to_drafts(
    original: Any, self: Any, logits: Tensor, num_draft_tokens: Sequence[int]
) -> Tensor:
    starts = [0, *accumulate(num_draft_tokens)]
    stops = {
        starts[request] + depth: entry[2]
        for request, entry in self.min_toks.items()
        for depth in range(min(_missing(entry), num_draft_tokens[request]))
    }
    ops.ban(logits, stops)
    return logits


def process_drafts(
    original: Any, self: Any, logits: Tensor, sampling_metadata: Any, metadata: Any
) -> Tensor:
    """Before 0.17 the rejection sampler runs no logits processor."""
    logits = original(self, logits, sampling_metadata, metadata)
    if processor := _processor_in(sampling_metadata.logitsprocs):
        apply_to_drafts(None, processor, logits, metadata.num_draft_tokens)
    return logits


def _missing(entry: Any) -> int:
    least, output, *_ = entry
    return least - len(output.tokens if isinstance(output, _Lagging) else output)


def _processor_in(processors: Any) -> Any:
    return next((p for p in processors.non_argmax_invariant if hasattr(p, "min_toks")), None)
