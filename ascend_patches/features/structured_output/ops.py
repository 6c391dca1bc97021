"""Bans what a grammar forbids, where the logits are. Only the bits travel to the device."""

import functools
from typing import Any

import numpy as np
import torch

from ascend_patches.device.tensors import upload

# The unpacked bits of this many logits are held at a time.
_CELLS = 1 << 23


@functools.cache
def _bits(device: torch.device) -> torch.Tensor:
    """In int32, since CANN compares int16 on the AI CPU."""
    return upload((1 << np.arange(32)).astype(np.int32), device)


@torch.inference_mode()  # as the logits were made
def apply(logits: torch.Tensor, bitmask: np.ndarray[Any, Any], sources: list[int]) -> None:
    """`bitmask [masks, words]` is int32, with a set bit for each token that is allowed.

    `sources` names the mask of each row of `logits`, or is -1 for a row that has none.
    """
    chosen = np.array(sources)
    if not (rows := np.flatnonzero(chosen >= 0)).size:
        return
    first, end = rows[0], rows[-1] + 1
    chosen = chosen[first:end]
    if not np.array_equal(chosen, np.arange(len(bitmask))):
        bitmask = bitmask[chosen]
        bitmask[chosen < 0] = -1
    # As in xgrammar, logits past the end of the mask are left alone.
    width, step = min(logits.shape[1], bitmask.shape[1] * 32), max(_CELLS // logits.shape[1], 1)
    words = upload(np.require(bitmask, np.int32, ("C", "W")), logits.device)
    for some, part in zip(words.split(step), logits[first:end, :width].split(step), strict=True):
        banned = (some[:, :, None] & _bits(logits.device)) == 0
        part.masked_fill_(banned.flatten(1)[:, :width], -torch.inf)
