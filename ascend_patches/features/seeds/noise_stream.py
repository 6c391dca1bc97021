"""Keeps the side stream off the sampler's noise until the main stream has read it."""

from collections.abc import Callable
from typing import Any

import torch
from vllm_ascend.utils import global_stream


def random_sample(original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    sampled = original(*args, **kwargs)
    # The noise is back in the side stream's pool by now. Waiting here, and not before the next
    # draw, still lets that draw overlap the next forward pass.
    global_stream().wait_stream(torch.npu.current_stream())  # type: ignore[attr-defined]
    return sampled
