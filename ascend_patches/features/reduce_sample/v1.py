"""Keeps `enable_reduce_sample` to the steps that it gets right, and gathers the others' logits.

Every rank decides from the same host state, so all take the same collectives.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm_ascend.ascend_config import get_ascend_config

from ascend_patches.patching.overrides import also_on_overrides

# What each of vLLM's own logits processors holds while it has work to do.
_WORK = {
    "MinPLogitsProcessor": "min_p_count",
    "LogitBiasLogitsProcessor": "biases",
    "MinTokensLogitsProcessor": "min_toks",
}


def pad_shard(original: Any, self: Any, hidden_states: Tensor, lm_head: Any, *args: Any) -> Any:
    """Give every rank the same width, so that its first token is its rank times that width."""
    logits = original(self, hidden_states, lm_head, *args)
    if get_ascend_config().enable_reduce_sample and logits.shape[-1] < self.org_vocab_size:
        missing = lm_head.shard_indices.num_org_elements_padded - logits.shape[-1]
        return pad(logits, (0, missing), value=-torch.inf) if missing > 0 else logits
    return logits


@also_on_overrides
def sample_tokens(original: Any, self: Any, grammar_output: Any) -> Any:
    config, state = get_ascend_config(), self.execute_model_state
    if not config.enable_reduce_sample or state is None or state.logits is None:
        return original(self, grammar_output)
    from vllm.distributed import get_tp_group

    logits, batch, group = state.logits, self.input_batch, get_tp_group()
    width, vocab = logits.shape[-1], batch.vocab_size
    if width < vocab:
        if grammar_output is None and not self.num_prompt_logprobs and _suits_shards(batch, width):
            # A soft cap has made the padding finite.
            logits[:, max(vocab - group.rank_in_group * width, 0) :] = -torch.inf
            if not batch.all_greedy:
                # The runner sizes its gather by the largest top-k of all slots. An unused slot
                # holds whatever was in that memory, which differs from rank to rank.
                batch.top_k_cpu[batch.num_reqs :] = vocab
                # With draft tokens, the runner leaves this at an earlier step's value.
                self.sampler.prepare_sampling(int(batch.top_k_cpu[: batch.num_reqs].max()))
            return original(self, grammar_output)
        whole = group.all_gather(logits.contiguous(), dim=-1)[:, :vocab]
        self.execute_model_state = state._replace(logits=whole)
    # The samplers, a prompt's logprobs and the drafter all read the setting as they run.
    config.enable_reduce_sample = False
    try:
        return original(self, grammar_output)
    finally:
        config.enable_reduce_sample = True


def _suits_shards(batch: Any, width: int) -> bool:
    """Tell whether each rank's best few tokens are all that the step needs."""
    options = batch.sampling_metadata
    budgets = getattr(options, "thinking_budget_state_holder", None)
    return (batch.all_greedy or batch.top_k_cpu[: batch.num_reqs].max() < width) and not (
        options.max_num_logprobs is not None
        or options.logprob_token_ids
        or options.allowed_token_ids_mask is not None
        or options.bad_words_token_ids
        or options.generators  # the noise would fall on other tokens
        or (budgets and budgets.has_tracked_requests())
        or any(getattr(p, _WORK.get(type(p).__name__, ""), True) for p in options.logitsprocs.all)
    )


def load_drafter(original: Any, self: Any, model: Any) -> None:
    """For EAGLE, the drafter looks for the logits processor one level too deep."""
    original(self, model)
    if get_ascend_config().enable_reduce_sample:
        inner = getattr(self.model, "model", None)
        if inner is not None and not hasattr(inner, "logits_processor"):
            # Not as a submodule, which would list it twice.
            vars(inner)["logits_processor"] = getattr(self.model, "logits_processor", None)
