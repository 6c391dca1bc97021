"""Small tensor chores that the operations share."""

import math
from typing import Any

import numpy as np
import torch

from ascend_patches.core import runtime
from ascend_patches.errors import PatchError

_Array = np.ndarray[Any, Any]
# `put_columns` takes about this many launches over a large vocabulary.
_FEW_CELLS = 64
_FEWEST_SCATTERED_ROWS = 3


def upload(array: np.ndarray[Any, Any], device: torch.device) -> torch.Tensor:
    """Copy to the device without making the host wait for it."""
    tensor = torch.from_numpy(array)
    return (tensor if device.type == "cpu" else tensor.pin_memory()).to(device, non_blocking=True)


def upload_all(device: torch.device, *arrays: _Array) -> list[torch.Tensor]:
    """Several arrays in one copy, which costs the host as much as a few launches."""
    sizes = [array.nbytes + -array.nbytes % 8 for array in arrays]
    packed, start = np.empty(sum(sizes), np.uint8), 0
    for array, size in zip(arrays, sizes, strict=True):
        packed[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
        start += size
    parts = upload(packed, device).split_with_sizes(sizes)
    return [
        part.view(getattr(torch, array.dtype.name)).as_strided(array.shape, _strides(array.shape))
        for part, array in zip(parts, arrays, strict=True)
    ]


def _strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def has_index_put() -> bool:
    """CANN does not list IndexPut for the 310P, and vllm-ascend has seen it fail there."""
    return "triton" in runtime.profile.capabilities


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


def get_columns(logits: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """As `logits.gather(1, columns)`, which a 310P gives to the AI CPU past 2,000 indices."""
    if has_index_put() or columns.numel() <= 2000:
        return logits.gather(1, columns)
    (rows, width), (row_step, step) = logits.shape, logits.stride()
    starts = torch.arange(rows, device=logits.device) * row_step
    cells = starts[:, None] + (columns if step == 1 else columns * step)
    flat = logits.as_strided(((rows - 1) * row_step + (width - 1) * step + 1,), (1,))
    return flat.index_select(0, cells.flatten()).view(columns.shape)


def put_columns(logits: torch.Tensor, columns: torch.Tensor, values: torch.Tensor) -> None:
    """Write `values` at each row's `columns`, both `[rows, n]`. Skip a column outside the row.

    Lanes that share a column must share a value. Each scatter has the one form that CANN keeps
    off the AI CPU: along the last of two axes, in enough rows, no longer than the profile says.
    """
    if 0 < len(logits) < _FEWEST_SCATTERED_ROWS:
        taller = [part.repeat(_FEWEST_SCATTERED_ROWS, 1) for part in (logits, columns, values)]
        put_columns(*taller)
        logits.copy_(taller[0][: len(logits)])
        return
    # Ascend's vector unit orders floats. A 310P's core casts between those and int32 only.
    places = columns.int().float()
    width = runtime.profile.tiling.scatter
    for start in range(0, logits.shape[1], width):
        part = logits[:, start : start + width]
        inside = (places >= start) & (places < start + part.shape[1])
        # A scatter has no mask. An idle lane repeats a live one, or rewrites the first column.
        lane, has_live = inside.float().argmax(1, keepdim=True), inside.any(1, keepdim=True)
        its_place = torch.where(has_live, places.gather(1, lane), float(start))
        its_value = torch.where(has_live, values.gather(1, lane), part[:, :1])
        targets = (torch.where(inside, places, its_place) - start).int().long()
        part.scatter_(1, targets, torch.where(inside, values, its_value))


def fill_cells(logits: torch.Tensor, rows: _Array, columns: _Array, value: float) -> None:
    """Write one value at one or more places that the host knows. `rows` is in ascending order."""
    if has_index_put():
        # One index into a flat view: a padded row would otherwise be copied out and back.
        cells = rows * logits.stride(0) + columns * logits.stride(1)
        flat = logits.as_strided((int(cells.max()) + 1,), (1,))
        flat.index_put_((upload(cells, logits.device),), logits.new_full(cells.shape, value))
    elif len(rows) <= _FEW_CELLS:
        for row, column in zip(rows.tolist(), columns.tolist(), strict=True):
            logits[row, column].fill_(value)
    else:
        counts = np.diff(rows.searchsorted(np.arange(rows[0], rows[-1] + 2)))
        padded = np.full((len(counts), counts.max()), -1, np.int32)
        padded[np.arange(counts.max()) < counts[:, None]] = columns
        values = logits.new_full(padded.shape, value)
        put_columns(logits[rows[0] : rows[-1] + 1], upload(padded, logits.device), values)
