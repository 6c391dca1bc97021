"""Each row draws its token as if there were no drafter. A draft stands if it is that token.

For drafts with no probabilities, that keeps the release's distribution and rate of acceptance.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ascend_patches.features.drafts.v2_rules import noise_arguments, verifies_by_entropy

_OTHER_RULES = ("use_fp64", "use_block_verification", "fly_window_size")


def call(
    original: Any, self: Any, logits: Tensor, input_batch: Any, *args: Any, **kwargs: Any
) -> Any:
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler as module

    states, slots = self.sampler.sampling_states, input_batch.idx_mapping_np
    theirs = module.rejection_sample
    if (states.seeds_set[slots] & (states.temperature.np[slots] > 0)).any():
        # It can be no target: vllm-ascend rebinds this name, and its dispatcher keeps a copy.
        module.rejection_sample = functools.partial(_draw_and_compare, theirs)
    try:
        return original(self, logits, input_batch, *args, **kwargs)
    finally:
        module.rejection_sample = theirs


def _draw_and_compare(theirs: Any, *args: Any, **kwargs: Any) -> Any:
    from vllm.v1.worker.gpu.sample.sampler import gumbel_sample

    if _has_another_rule(args, kwargs):
        return theirs(*args, **kwargs)
    logits, _, inputs, starts, positions, _, slots, _, temperatures, seeds, most, _ = args
    drawn = gumbel_sample(logits, slots, temperatures, seeds, positions, **noise_arguments())

    rows = starts[:-1, None] + torch.arange(most + 1, dtype=starts.dtype, device=starts.device)
    cells = rows.clamp(max=len(drawn) - 1).flatten()
    tokens, inputs = (each.index_select(0, cells).view(rows.shape) for each in (drawn, inputs))
    # A request's inputs are its last token, and then its draft tokens.
    falls = (rows[:, 1:] >= starts[1:, None]) | (inputs[:, 1:] != tokens[:, :-1])
    return tokens, (falls.float().cumsum(1) == 0).sum(1, dtype=torch.int32) + 1


def _has_another_rule(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    draft_logits, synthetic_rates = args[1], args[11]
    if any(each is not None for each in (draft_logits, synthetic_rates, kwargs.get("contexts"))):
        return True
    return verifies_by_entropy() or any(kwargs.get(rule) for rule in _OTHER_RULES)
