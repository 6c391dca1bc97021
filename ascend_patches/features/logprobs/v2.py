"""Logprobs on the V2 runner."""

from typing import Any

import numpy as np
from torch import Tensor

from ascend_patches.device.tensors import upload
from ascend_patches.features.logprobs import ops


def score_drafts(
    original: Any, self: Any, input_batch: Any, sampled: Tensor, num_sampled: Tensor, logits: Tensor
) -> Any:
    """The rejection sampler does not pass `logprob_token_ids` on."""
    from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores

    slots, chosen = input_batch.idx_mapping_np, self.sampler.logprob_token_ids_state
    if not (most_chosen := chosen.max_num_token_ids(slots)):
        return original(self, input_batch, sampled, num_sampled, logits)
    starts = input_batch.cu_num_logits_np[: len(slots) + 1]
    requests = upload(np.arange(len(slots)).repeat(np.diff(starts)), logits.device)
    # Past a rejected draft token the ids are undefined, and nobody reads their logprobs.
    tokens = sampled[requests, input_batch.expanded_local_pos].clamp(0, logits.shape[1] - 1)
    return compute_topk_scores(
        logits,
        max(self.sampler.sampling_states.max_num_logprobs(slots), 0),
        tokens,
        starts.tolist(),
        logprob_token_ids_state=chosen,
        expanded_idx_mapping=input_batch.expanded_idx_mapping,
        max_per_req_token_ids=most_chosen,
        logits_mode=self.sampler.logprobs_mode.endswith("logits"),
    )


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
    """The scheduler pads a prompt's last token with draft tokens, and vLLM scores those too."""
    batch = input_batch
    tables = original(
        self, logits_fn, hidden_states, batch, all_token_ids, num_computed_tokens, prompt_lens
    )
    for name, table in list(tables.items()):
        row = batch.req_ids.index(name)
        end = batch.num_computed_prefill_tokens_np[row] + batch.num_scheduled_tokens[row]
        padding = int(end - prompt_lens[batch.idx_mapping_np[row]])
        if padding >= len(table.logprobs):
            del tables[name]
        elif padding > 0:
            tables[name] = type(table)(*(part[:-padding] for part in table[:3]))
    return tables


def rank_from_one(original: Any, *args: Any, **kwargs: Any) -> Any:
    """vllm-ascend's kernel counts only the better tokens."""
    table = original(*args, **kwargs)
    return table._replace(selected_token_ranks=table.selected_token_ranks + 1)


def gather_logprobs_310p(
    original: Any, logprobs: Tensor, num_logprobs: int, token_ids: Tensor
) -> Any:
    """The 310P's own sampler gives the best token rank 0."""
    from vllm.v1.outputs import LogprobsTensors

    return LogprobsTensors(*ops.of_best(logprobs, num_logprobs, token_ids))
