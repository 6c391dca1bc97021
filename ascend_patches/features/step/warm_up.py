"""Compiles at the start whatever a step may launch. It takes no random numbers."""

import functools
from collections.abc import Iterable

import numpy as np
import torch

from ascend_patches.core import runtime
from ascend_patches.features.step import plan
from ascend_patches.features.step.columns import OPERATION
from ascend_patches.features.step.ops import logprobs, narrow, wide

# vLLM pads a model's vocabulary to a multiple of this, and its logits keep the stride.
_PADDING = 64


def run(
    vocab: int, dtypes: Iterable[torch.dtype], tokens: torch.dtype, device: torch.device
) -> None:
    # The interpreter compiles nothing.
    compiles = device.type != "cpu" and runtime.backend_of(OPERATION) == "triton"
    if compiles and vocab in narrow.KERNEL_VOCABULARIES:
        for dtype in dtypes:
            launch_everything(vocab, dtype, tokens, device)


@functools.cache
def launch_everything(
    vocab: int, dtype: torch.dtype, token_dtype: torch.dtype, device: torch.device
) -> None:
    group = plan.group_of(plan.Options(*np.array([[1], [1], [0.5], [0], [0]])), 3, device)
    uniforms = group.table.new_zeros(2 * group.size)
    for stride in {vocab, vocab + -vocab % _PADDING}:
        logits = uniforms.new_zeros((1, stride), dtype=dtype)[:, :vocab]
        tokens = narrow.draw(logits, group, uniforms, token_dtype)
        logprobs.of_tokens(logits, tokens, 1, "raw_logprobs")
        wide.draw(logits, group, uniforms)
