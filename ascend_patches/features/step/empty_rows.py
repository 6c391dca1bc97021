"""Counts the rows that had no token to draw: all of their logits were NaN, or banned.

Only the device knows of them. So some steps' figures are sent together, and no step waits.
"""

import torch
from torch import Tensor

from ascend_patches.core import runtime
from ascend_patches.features.step.options import OPERATION
from ascend_patches.harness import audits
from ascend_patches.patching import audit

AT_ONCE = 32
# A 310P has no infinity, and gives the least fp16 number instead.
BANNED = -6e4
_waiting: list[Tensor] = []


def note(bests: list[Tensor]) -> None:
    if runtime.is_on_trial:
        return
    _waiting.extend(bests)
    if len(_waiting) >= AT_ONCE:
        device, together = bests[0].device, torch.cat(_waiting)
        _waiting.clear()
        copy = together.to("cpu", non_blocking=True)
        audit.in_background(OPERATION, audits.later(_count, device, copy))


def _count(bests: Tensor) -> None:
    runtime.count_empty_rows(len(bests) - int((bests.float() > BANNED).sum()))
