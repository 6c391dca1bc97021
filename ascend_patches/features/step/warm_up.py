"""Runs at the start every form that a step may take. It draws from no generator.

A kernel's first launch compiles it, and an operator's first call takes a fifth of a second.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from ascend_patches.core import runtime
from ascend_patches.device import backend
from ascend_patches.errors import KernelError, PatchError
from ascend_patches.features.step import columns, handing_back, rows
from ascend_patches.features.step.options import OPERATION, Options
from ascend_patches.features.step.with_kernels import KernelRows, Marks
from ascend_patches.features.step.with_torch import TorchRows, last_built

# vLLM pads a model's vocabulary to a multiple of this, and its logits keep the stride.
_PADDING = 64
# A row of each kind that the torch back end has. The last is seeded.
_KINDS = [(1, 1, 1), (1, 2, 1), (0, 0, 1), (1, 0, 0.5), (1, 0, 1), (1, 200, 0.1), (1, 0, 1)]
_OPTIONS = Options(*np.array([(*kind, 0.1) for kind in _KINDS], np.float32).T)


def run(runner: str, vocab: int, device: torch.device) -> None:
    # The interpreter compiles nothing, and a trial makes its own calls.
    if device.type == "cpu" or runtime.is_on_trial or vocab < handing_back.SHORTEST_ROW:
        return
    for dtype in _dtypes_of_the_head():
        if rows.uses_kernels(vocab):
            try:
                launch_everything(runner, vocab, dtype, device)
            except KernelError as error:
                _leave_the_kernels(error)
        if not rows.uses_kernels(vocab):
            call_everything(vocab, dtype, device)


def _dtypes_of_the_head() -> set[torch.dtype]:
    """The kernels take many seconds to compile, so no other is worth it."""
    from vllm.config import vllm as config

    model = getattr(config._current_vllm_config, "model_config", None)
    return {model.dtype, model.head_dtype} if model else set()


def _leave_the_kernels(error: KernelError) -> None:
    """The back ends draw different tokens, and only the self-check can move all ranks at once."""
    if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        raise PatchError(
            f"{error}, and one rank cannot leave the kernels alone. Turn the self-check on, or "
            "set ASCEND_PATCH_V1_STEP=0 and ASCEND_PATCH_V2_STEP=0."
        ) from error
    backend.demote(OPERATION, error)


@functools.cache
def launch_everything(runner: str, vocab: int, dtype: torch.dtype, device: torch.device) -> None:
    floats = torch.ones(2, dtype=torch.float32, device=device)
    ints, longs = floats.int(), torch.zeros(2, dtype=torch.int64, device=device)
    marks = Marks().renewed(np.ones(1, np.int32), np.zeros(1, np.int64), device)
    for stride in {vocab, vocab + -vocab % _PADDING}:
        logits = floats.new_zeros((1, stride), dtype=dtype)[:, :vocab]
        table, tokens = floats.new_zeros(1, columns.WIDTH), longs if runner == "v2" else ints
        drawn = KernelRows(logits, table, tokens.dtype, marks, lambda: _OPTIONS, None, True)
        options = (floats, ints, *[floats] * 5)
        if runner == "v1":
            drawn.describe("describe_v1", 1, *options, ints, ints, more=(0, vocab))
            drawn.widened()
            drawn.edited = None
        starts = torch.arange(2, dtype=torch.int32, device=device)
        for slots in (starts, longs) if runner == "v2" else ():
            batch = (
                longs,
                slots,
                starts,
                longs,
                longs,
                ints,
                ints,
                ints,
                ints.clone(),
                ints.clone(),
            )
            drawn.describe("describe_v2", 1, *options, *batch, more=(0,))
        for mode in ("raw_logprobs", "processed_logprobs"):
            drawn.score(drawn.draw(_best, mode), 1, mode)
            drawn.edited = floats.new_zeros((1, vocab))
        drawn.accept(ints, 1, 2)


@functools.cache
def call_everything(vocab: int, dtype: torch.dtype, device: torch.device) -> None:
    count = len(_OPTIONS.top_k)
    logits = torch.zeros((count, vocab), dtype=dtype, device=device)
    options = _OPTIONS._replace(top_k=np.where(_OPTIONS.top_k, _OPTIONS.top_k, vocab).astype(int))
    noise = functools.partial(np.zeros, dtype=np.float32)
    drawn = TorchRows(logits, logits, torch.int32, noise, options, np.array([6]), np.array([0]))
    tokens = drawn.draw(_best, "raw_logprobs")
    drawn.score(tokens, 1, "raw_logprobs")
    drawn.accept(tokens, np.array([0, count]), np.array([0]), count)
    # A batch with no options has its logprobs from its draw.
    plain = options.of_rows(np.full(count, 4))._replace(min_p=np.zeros(count))
    drawn = TorchRows(logits, logits, torch.int32, noise, plain, None, True)
    drawn.score(drawn.draw(None, "raw_logprobs"), 0, "raw_logprobs")
    last_built.clear()  # sleep may discard what is made at the start


def _best(filtered: Tensor, seeded: Tensor) -> Tensor:
    return filtered.argmax(1)
