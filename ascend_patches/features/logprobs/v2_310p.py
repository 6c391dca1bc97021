"""The 310P's own V2 sampler knows only raw logprobs of the best tokens, and has no Triton."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_patches.device.tensors import get_columns, upload
from ascend_patches.features.logprobs import ops
from ascend_patches.patching import kept

# A prompt's rows are scored so many at a time, since vLLM sets no memory aside for their logprobs.
_ROWS = 128


@dataclass
class Asked:
    """What the release's sampler is not told."""

    mode: str = "raw_logprobs"
    chosen: dict[int, list[int]] = field(default_factory=dict)  # by slot
    needs_rows: bool = False  # the step under way must filter whole rows, for their logprobs


class _Prompts(NamedTuple):
    tokens: np.ndarray[Any, Any]  # by slot


def sample(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """The runner's. It comes before anything in a step that is scored."""
    kept.of(self.sampler, Asked).mode = self.model_config.logprobs_mode
    kept.put(self.prompt_logprobs_worker, _Prompts(self.req_states.all_token_ids.np))
    return original(self, *args, **kwargs)


def add_request(original: Any, self: Any, req_idx: int, sampling_params: Any) -> None:
    original(self, req_idx, sampling_params)
    chosen = kept.of(self, Asked).chosen
    chosen.pop(req_idx, None)
    if sampling_params.logprob_token_ids:
        chosen[req_idx] = sampling_params.logprob_token_ids


def call(
    original: Any, self: Any, logits: Tensor, input_batch: Any, *rest: Any, **named: Any
) -> Any:
    """Of the sampler or the rejection sampler. Each draws as ever, and we report the logprobs."""
    sampler, slots = getattr(self, "sampler", self), input_batch.idx_mapping_np
    asked = kept.of(sampler, Asked)
    has_chosen = asked.chosen and not asked.chosen.keys().isdisjoint(slots.tolist())
    count = sampler._batch_max_num_logprobs(slots)
    if not has_chosen and (count is None or asked.mode == "raw_logprobs"):
        return original(self, logits, input_batch, *rest, **named)
    seen, process = [logits], sampler._apply_postprocess

    def process_and_keep(*args: Any, **kwargs: Any) -> Tensor:
        seen.append(process(*args, **kwargs))
        return seen[-1]

    shadows: dict[str, Any] = {"_batch_max_num_logprobs": lambda _: None}
    if asked.mode.startswith("processed") and sampler._batch_needs_logits_processing(slots):
        asked.needs_rows, shadows["_apply_postprocess"] = True, process_and_keep
    vars(sampler).update(shadows)
    try:
        output = original(self, logits, input_batch, *rest, **named)
    finally:
        asked.needs_rows = False
        for name in shadows:
            delattr(sampler, name)
    output.logprobs_tensors = _table(seen[-1], output.sampled_token_ids, count, input_batch, asked)
    return output


def _table(logits: Tensor, sampled: Tensor, count: int | None, batch: Any, asked: Asked) -> Any:
    from vllm.v1.outputs import LogprobsTensors

    slots = batch.idx_mapping_np
    starts = batch.cu_num_logits_np[: len(slots) + 1]
    requests, has_drafts = np.arange(len(slots)).repeat(np.diff(starts)), starts[-1] > len(slots)
    tokens = sampled[:, 0]
    if has_drafts:
        places = requests * sampled.shape[1] + np.arange(starts[-1]) - starts[requests]
        # Past a rejected draft token the ids are -1, and nobody reads their logprobs.
        tokens = sampled.flatten()[upload(places, logits.device)].clamp(0, logits.shape[1] - 1)
    by_row = enumerate(slots[requests].tolist())
    chosen = {row: asked.chosen[slot] for row, slot in by_row if slot in asked.chosen}
    scores = _scores(logits, asked.mode.endswith("logits"))
    ids, values, ranks = ops.of_best(scores, count or 0, tokens)
    if chosen:
        width = max(count or 0, *map(len, chosen.values()))
        # The further columns are only for chosen ids, so they need no search for the best.
        ids = torch.cat((ids, ids.new_zeros((len(ids), 1 + width - ids.shape[1]))), dim=1)
        table = ops.chosen_table(chosen, len(ids), width, logits.device)
        ids, values = ops.with_chosen(scores, ids, table)
    return LogprobsTensors(ids, values, ranks, starts.tolist() if has_drafts else None)


def _scores(logits: Tensor, as_logits: bool) -> Tensor:
    return logits.float() if as_logits else logits.log_softmax(1, dtype=torch.float32)


def score_prompts(
    original: Any,
    self: Any,
    logits_fn: Any,
    hidden_states: Tensor,
    input_batch: Any,
    all_token_ids: Tensor,
    num_computed_tokens: Tensor,
    prompt_lens: Any,
) -> Any:
    """This runner's tokens and counts are on the host. `next_tokens` gets those in their place."""
    batch, tokens = input_batch, kept.find(self, _Prompts)
    return original(self, logits_fn, hidden_states, batch, tokens, batch, prompt_lens)


def next_tokens(
    original: Any,
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Any,
    all_token_ids: _Prompts,
) -> Tensor:
    """The token that follows each of the step's. Nobody reads one that is past its prompt."""
    batch, tokens = num_computed_tokens, np.zeros(num_tokens, np.int64)
    for request, slot in enumerate(batch.idx_mapping_np):
        start, end = batch.query_start_loc_np[request : request + 2]
        first = batch.num_computed_prefill_tokens_np[request] + 1
        known = all_token_ids.tokens[slot, first : first + end - start]
        tokens[start : start + len(known)] = known
    return upload(tokens, idx_mapping.device)


def score_best(
    original: Any,
    logits: Tensor,
    num_logprobs: int,
    sampled_token_ids: Tensor,
    *args: Any,
    logits_mode: bool = False,
    **kwargs: Any,
) -> Any:
    """On this chip only a prompt's logprobs come here."""
    from vllm.v1.outputs import LogprobsTensors

    parts = [
        ops.of_best(_scores(rows, logits_mode), num_logprobs, tokens.clamp(0, rows.shape[1] - 1))
        for rows, tokens in zip(logits.split(_ROWS), sampled_token_ids.split(_ROWS), strict=True)
    ]
    return LogprobsTensors(*map(torch.cat, zip(*parts, strict=True)))


def score_chosen(original: Any, logits: Tensor, token_ids: Tensor) -> Tensor:
    parts = zip(logits.split(_ROWS), token_ids.split(_ROWS), strict=True)
    return torch.cat([get_columns(_scores(rows, False), ids) for rows, ids in parts])
