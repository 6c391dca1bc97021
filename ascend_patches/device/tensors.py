"""Small tensor chores that the operations share."""

from typing import Any

import numpy as np
import torch

from ascend_patches.core import runtime
from ascend_patches.errors import PatchError


def upload(array: np.ndarray[Any, Any], device: torch.device) -> torch.Tensor:
    """Copy to the device without making the host wait for it."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def flat_view(logits: torch.Tensor) -> torch.Tensor:
    """View all rows as one, padding included: a cell is `row * stride(0) + column * stride(1)`."""
    last = sum((size - 1) * step for size, step in zip(logits.shape, logits.stride(), strict=True))
    return logits.as_strided((last + 1,), (1,))


def put(flat: torch.Tensor, cells: torch.Tensor, values: torch.Tensor) -> None:
    if "triton" in runtime.profile.capabilities:
        flat.index_put_((cells,), values)
    else:
        # CANN does not list IndexPut for the 310P, and vllm-ascend has seen it fail there.
        flat.scatter_(0, cells.long(), values)


def check_logits(logits: torch.Tensor, rows: int) -> None:
    if logits.ndim != 2 or logits.shape[0] != rows:
        raise PatchError(
            f"logits of shape {tuple(logits.shape)} came with a batch of {rows} rows. This build "
            "calls its sampler in a new way: run `ascend-patches drift`, or set ASCEND_PATCHES=0."
        )


def penalise(
    logits: torch.Tensor,
    counts: torch.Tensor,
    seen: torch.Tensor,
    repetition: torch.Tensor,
    frequency: torch.Tensor,
    presence: torch.Tensor,
) -> torch.Tensor:
    """The kernels' arithmetic, step for step, so that both back ends round alike."""
    wide = logits.float()
    wide = wide * torch.where(wide > 0, 1.0 / repetition, repetition)
    wide = wide - frequency * counts - presence * counts.clamp(max=1)
    active = (repetition != 1) | (frequency != 0) | (presence != 0)
    return torch.where(seen & active, wide.to(logits.dtype), logits)


def repeat_a_chosen(
    tokens: torch.Tensor, chosen: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Aim each row's idle lanes at one of its chosen tokens, so that a scatter needs no mask.

    Return the columns, and which rows have a chosen token at all; the others aim at column 0.
    """
    # Ascend's vector unit orders floats, not integers.
    stand_in = torch.where(chosen, tokens.float(), -1.0).amax(1, keepdim=True)
    return torch.where(chosen, tokens.float(), stand_in.clamp(min=0)).long(), stand_in >= 0
