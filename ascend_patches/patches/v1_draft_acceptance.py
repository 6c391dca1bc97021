"""Sends vllm-ascend's block verification to its own token-by-token test, which is exact."""

from collections.abc import Callable
from typing import Any

from vllm_ascend.sample import rejection_sampler

from ascend_patches import runtime


class TokenwiseKernel:
    """Stands in for the block kernel. The two take the same arguments."""

    def __init__(self, original: Any) -> None:
        pass

    def __getitem__(self, grid: Any) -> Any:
        runtime.count_call("v1_draft_acceptance")
        return rejection_sampler.rejection_random_sample_kernel[grid]


def tokenwise_torch(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    rejection_sampler.rejection_random_sample_pytorch(*args, **kwargs)
