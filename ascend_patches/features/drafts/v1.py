"""vllm-ascend's V1 rejection sampler."""

import copy
from collections.abc import Callable
from typing import Any

from vllm_ascend.sample import rejection_sampler

from ascend_patches.core import runtime


class TokenwiseKernel:
    """Replaces block verification with the release's exact test, which has the same arguments."""

    def __init__(self, original: Any) -> None:
        pass

    def __getitem__(self, grid: Any) -> Any:
        runtime.count_call("v1_draft_acceptance")
        return rejection_sampler.rejection_random_sample_kernel[grid]


def tokenwise_torch(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    rejection_sampler.rejection_random_sample_pytorch(*args, **kwargs)


def sample_recovered_tokens(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Draw no noise from the generator of a request that has no draft tokens."""
    _, num_draft_tokens, _, _, _, _, metadata, *rest = args
    drafting = {row: g for row, g in metadata.generators.items() if num_draft_tokens[row]}
    if len(drafting) < len(metadata.generators):
        metadata = copy.copy(metadata)
        metadata.generators = drafting
    return original(*args[:6], metadata, *rest, **kwargs)


def sample_recovered_tokens_310p(
    original: Callable[..., Any], sampler: Any, *args: Any, **kwargs: Any
) -> Any:
    """The 310P's rejection sampler has the same function as a method."""
    return sample_recovered_tokens(original.__get__(sampler), *args, **kwargs)
