"""Replaces vllm-ascend's acceptance kernel, whose random number is a constant 0."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ascend_patches.core import runtime
from ascend_patches.features.drafts.ops import Drafts, Scores, Verdict, accept, warm
from ascend_patches.features.history.v2 import warm_up_steps

# Past any real position, and still an int32.
_UNUSED_POSITIONS = 1 << 30
# How many logits vllm-ascend summarises at once.
_BLOCK = 8192


def sampler_init(original: Any, self: Any, sampler: Any, spec_config: Any, device: Any) -> None:
    original(self, sampler, spec_config, device)
    steps, drawn = spec_config.num_speculative_tokens, spec_config.draft_sample_method != "greedy"
    requests = sampler.penalties_state.req_states
    for logits, _ in warm_up_steps(requests, "drafts") if steps else ():
        warm(logits, steps, -(-logits.shape[1] // _BLOCK), drawn)


def rejection_sample(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A draft drawn at random has used up its position's noise, so its replacement needs other."""
    _, draft_logits, _, _, positions, _, _, local_positions, *_ = args
    if draft_logits is not None:
        judges_a_draft = local_positions.roll(-1) > 0
        positions = positions + judges_a_draft * _UNUSED_POSITIONS
    return original(*args[:4], positions, *args[5:], **kwargs)


class AcceptanceKernel:
    def __init__(self, original: Any) -> None:
        pass

    def __getitem__(self, grid: Any) -> Any:
        runtime.count_call("v2_draft_acceptance")
        return _launch


def _launch(*args: Any, HAS_DRAFT_LOGITS: bool, **options: Any) -> None:
    # The integers among the arguments are strides and sizes, which the tensors know too.
    (
        sampled, accepted, target_lse, draft_lse,
        target_logits, target_argmax, target_maxima, target_sums,
        input_ids, draft_logits, draft_maxima, draft_sums,
        row_starts, slots, temperatures, seeds, positions,
    ) = (argument for argument in args if isinstance(argument, Tensor))  # fmt: skip
    accept(
        Drafts(input_ids, positions, row_starts, slots, temperatures, seeds),
        Scores(target_logits, target_maxima, target_sums, target_argmax),
        Scores(draft_logits, draft_maxima, draft_sums) if HAS_DRAFT_LOGITS else None,
        Verdict(sampled, accepted, target_lse, draft_lse),
    )
