"""Keeps a digest of the tokens of each audited step, by which the ranks are compared."""

import zlib
from collections import deque
from typing import Any

import numpy as np
from torch import Tensor
from vllm.distributed import parallel_state

from ascend_patches.core import runtime
from ascend_patches.harness import audits
from ascend_patches.patching import audit
from ascend_patches.patching.overrides import also_on_overrides
from ascend_patches.server import launcher

_steps = 0
_digests: deque[tuple[int, int]] = deque(maxlen=256)


@also_on_overrides
def after_v1(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    output = original(self, *args, **kwargs)
    _note(output.sampled_token_ids)
    return output


def after_v2(
    original: Any,
    self: Any,
    model_runner_output: Any,
    sampler_output: Any,
    num_sampled_tokens: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    original(self, model_runner_output, sampler_output, num_sampled_tokens, *args, **kwargs)
    _note(sampler_output.sampled_token_ids, num_sampled_tokens)


def digests() -> dict[Any, int]:
    """By a key that two ranks share only for a step at which they must draw the same tokens."""
    # A rank that has missed a step, which a fault-tolerant engine survives, numbers them otherwise.
    return {
        (parallel_state.get_tp_group().first_rank, _steps, step): digest
        for step, digest in list(_digests)
    }


def forget() -> None:
    """Judge only the steps from now on. Comparisons that are under way fill the old list."""
    global _digests
    _digests = deque(maxlen=_digests.maxlen)


def _note(tokens: Tensor, *counts: Tensor) -> None:
    global _steps
    _steps += 1
    if not audit.is_due(_steps - 1):
        return
    if parallel_state.get_tp_group().world_size == launcher.ranks_to_compare == 1:
        return
    step, kept = _steps, _digests

    def digest(tokens: Tensor, counts: Tensor | None = None) -> None:
        drawn = tokens.numpy()
        if counts is not None:  # V2 leaves the rest of a row unwritten
            is_drawn = np.arange(drawn.shape[1]) < counts.numpy()[: len(drawn), None]
            drawn = np.where(is_drawn, drawn, -1)
        kept.append((step, zlib.crc32(drawn.astype(np.int64).tobytes())))
        if launcher.ranks_to_compare > 1:
            launcher.compare(*kept[-1])
        runtime.count("audited", audit.RANKS)

    try:
        copies = (audits.download(tensor, tokens.device) for tensor in (tokens, *counts))
        audit.in_background(audit.RANKS, audits.later(digest, tokens.device, *copies))
    except Exception as error:
        audit.give_up(audit.RANKS, error)
