"""Hooks that several V1 patches share."""

from typing import Any
from weakref import WeakValueDictionary

import torch

from ascend_patches.features.history.rows import HostRows
from ascend_patches.features.history.watched_output import WatchedOutput

# vLLM tells a sampler nothing of the model's head, so it is found by its width; a draft model's may
# be cut differently. The values are the heads' own, and go with them.
_shard_of_width = WeakValueDictionary[int, Any]()


def add_request(original: Any, self: Any, request: Any) -> Any:
    params = request.sampling_params
    if params is not None:
        strengths = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
        output, prompt = request.output_token_ids, request.prompt_token_ids or ()
        penalised = strengths != (1, 0, 0)
        # A request that only sat out a step keeps its list, and with it all that is counted.
        if not (isinstance(output, WatchedOutput) and output.is_for(prompt, penalised)):
            request.output_token_ids = WatchedOutput(output, prompt, penalised)
    return original(self, request)


def join_all_drafts(original: Any, output_token_ids: Any, spec_token_ids: Any = None) -> Any:
    """Spare the sampler a copy of every history."""
    return HostRows(output_token_ids, spec_token_ids)


def join_each_draft(original: Any, output_token_ids: Any, spec_token_ids: Any = None) -> Any:
    """Spare the rejection sampler a copy of every history for every draft."""
    if spec_token_ids is None or not output_token_ids:
        return original(output_token_ids, spec_token_ids)
    return HostRows(output_token_ids, spec_token_ids, list(map(len, spec_token_ids)))


def rows_of(histories: Any, draft_counts: list[int] | None = None) -> HostRows:
    """The runner's draft counts decide the rows, where the lists of drafts might disagree."""
    if not isinstance(histories, HostRows):
        return HostRows(histories)
    if draft_counts is None or histories.rows_per_request == draft_counts:
        return histories
    return HostRows(histories.outputs, histories.drafts, draft_counts)


def note_shard(original: Any, self: Any, lm_head: Any, *args: Any, **kwargs: Any) -> Any:
    """The last rank's slice is trimmed, so it does not start at its rank times its width."""
    logits = original(self, lm_head, *args, **kwargs)
    if logits is not None and not torch.compiler.is_compiling():
        shard, width = getattr(lm_head, "shard_indices", None), logits.shape[-1]
        if shard and width < self.org_vocab_size:
            _shard_of_width[width] = shard
        else:
            _shard_of_width.pop(width, None)
    return logits


def first_token(logits: torch.Tensor) -> int:
    shard = _shard_of_width.get(logits.shape[-1])
    return int(shard.org_vocab_start_index) if shard else 0


def strengths_of(metadata: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return metadata.repetition_penalties, metadata.frequency_penalties, metadata.presence_penalties
