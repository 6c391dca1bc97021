"""Small tensor chores that the operations share."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ascend_patches.core import runtime
from ascend_patches.errors import PatchError

_Array = np.ndarray[Any, Any]
# Up to so many writes cost less than the copies of `put_columns`.
_FEW_CELLS = 64
_FEWEST_SCATTERED_ROWS = 3
# Bounds the copy that a scatter in chunks makes: 276 rows of 151,936.
_COPIED_AT_ONCE = 40 << 20


def upload(array: np.ndarray[Any, Any], device: torch.device) -> torch.Tensor:
    """Copy to the device without making the host wait for it."""
    tensor = torch.from_numpy(array)
    return (tensor if device.type == "cpu" else tensor.pin_memory()).to(device, non_blocking=True)


def upload_all(device: torch.device, *arrays: _Array) -> list[torch.Tensor]:
    """Several arrays in one copy, which costs the host as much as a few launches."""
    packed, starts = bytearray(), []
    for array in arrays:
        starts.append(len(packed))
        packed += array.tobytes() + bytes(8 - array.nbytes % 8)
    whole = upload(np.frombuffer(packed, np.uint8), device)
    typed = {dtype: whole.view(_dtype_of(dtype)) for dtype in {array.dtype for array in arrays}}
    return [
        typed[array.dtype].as_strided(array.shape, _strides(array.shape), start // array.itemsize)
        for array, start in zip(arrays, starts, strict=True)
    ]


@functools.cache
def _dtype_of(dtype: np.dtype[Any]) -> torch.dtype:
    """numpy takes microseconds to name one."""
    return torch.from_numpy(np.empty(0, dtype)).dtype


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
    seen: torch.Tensor | None,
    repetition: torch.Tensor | None,
    frequency: torch.Tensor,
    presence: torch.Tensor,
) -> torch.Tensor:
    """The kernels' arithmetic, step for step, so that both back ends round alike.

    With no `seen`, all are. Neutral strengths leave every value as it is.
    """
    wide = logits.float()
    if repetition is not None:
        wide = wide * torch.where(wide > 0, repetition.reciprocal(), repetition)
    # The last product is exact, so it may be fused.
    wide = (wide - frequency * counts).addcmul_(presence, counts.clamp(max=1), value=-1)
    return wide.to(logits.dtype) if seen is None else wide.to(logits.dtype).where(seen, logits)


def get_columns(logits: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """As `logits.gather(1, columns)`, which a 310P gives to the AI CPU past 2,000 indices."""
    if has_index_put() or columns.numel() <= 2000:
        return logits.gather(1, columns)
    starts = torch.arange(len(logits), device=logits.device) * logits.stride(0)
    cells = torch.add(starts[:, None], columns, alpha=logits.stride(1))
    return _flat(logits).index_select(0, cells.flatten()).view(columns.shape)


def edit_columns(
    logits: torch.Tensor,
    rows: _Array,
    columns: torch.Tensor,
    edit: Callable[[torch.Tensor], torch.Tensor],
) -> None:
    """Replace the values at the `columns [rows, n]` of some ascending `rows` by `edit` of them.

    Every column is inside the row, and lanes that share one must get the same value.
    """
    chunks = () if has_index_put() else _chunks_of(rows, logits.shape[1])
    starts, *places = upload_all(logits.device, rows[:, None] * logits.stride(0), *chunks)
    flat, cells = _flat(logits), torch.add(starts, columns, alpha=logits.stride(1)).flatten()
    values = edit(flat.index_select(0, cells).view(columns.shape))
    if places:
        _put_in_chunks(logits[rows[0] : rows[-1] + 1], columns, values, *places)
    else:
        flat.index_put_((cells,), values.flatten())


def put_columns(logits: torch.Tensor, columns: torch.Tensor, values: torch.Tensor) -> None:
    """Write `values` at each row's `columns`, both `[rows, n]`. Skip a column outside the row.

    Lanes that share a column must share a value.
    """
    if not columns.numel():
        return
    if len(logits) < _FEWEST_SCATTERED_ROWS or logits.shape[1] > runtime.profile.tiling.scatter:
        chunks = _chunks_of(np.arange(len(logits)), logits.shape[1])
        _put_in_chunks(logits, columns, values, *upload_all(logits.device, *chunks))
        return
    # A scatter has no mask. An idle lane repeats a live one, or rewrites the first column.
    # Ascend's vector unit orders floats. A 310P's core casts between those and int32 only.
    places = columns.int().float()
    inside = (places >= 0) & (places < logits.shape[1])
    lane, has_live = inside.float().argmax(1, keepdim=True), inside.any(1, keepdim=True)
    its_value = torch.where(has_live, values.gather(1, lane), logits[:, :1])
    targets = torch.where(inside, places, places.gather(1, lane) * has_live).int().long()
    logits.scatter_(1, targets, torch.where(inside, values, its_value))


def _flat(logits: torch.Tensor) -> torch.Tensor:
    """For one index: a padded row would otherwise be copied out and back."""
    (rows, width), (row_step, step) = logits.shape, logits.stride()
    return logits.as_strided(((rows - 1) * row_step + (width - 1) * step + 1,), (1,))


def _chunks_of(rows: _Array, width: int) -> tuple[_Array, _Array]:
    """Cut the rows from the first to the last. Give each chunk its lanes' row, and its origin.

    CANN keeps a scatter off the AI CPU only in enough rows, no longer than the profile says.
    """
    span = np.arange(rows[0], rows[-1] + 1)
    count = max(-(-width // (runtime.profile.tiling.scatter - 2)), _FEWEST_SCATTERED_ROWS)
    owners, origins = rows.searchsorted(span), np.arange(count) * _chunk_size(width, count) - 1
    origins = np.where((rows[owners] == span)[:, None], origins, width)
    return owners.repeat(count), origins.reshape(-1, 1)


def _chunk_size(width: int, count: int) -> int:
    """A copy with shorter runs would go to the AI CPU."""
    return max(-(-width // count), 32)


def _put_in_chunks(
    logits: torch.Tensor, columns: torch.Tensor, values: torch.Tensor, owners: torch.Tensor,
    origins: torch.Tensor,
) -> None:  # fmt: skip
    """A chunk's copy has a spare cell at each end, for the lanes that fall outside it."""
    rows, width = logits.shape
    count, most = len(owners) // rows, max(_COPIED_AT_ONCE // width, 1)
    if rows > most:
        slabs = (logits.split(most), owners.split(most * count), origins.split(most * count))
        for slab, *places in zip(*slabs, strict=True):
            _put_in_chunks(slab, columns, values, *places)
        return
    size = _chunk_size(width, count)
    copy, whole = logits.new_empty((len(owners), size + 2)), width // size
    chunks = copy.view(rows, -1, size + 2)[..., 1:-1]
    body = logits[:, : whole * size].unflatten(1, (whole, size))
    pairs = [(chunks[:, :whole], body)] if whole else []
    if rest := width % size:
        pairs.append((chunks[:, whole, :rest], logits[:, -rest:]))
    for copied, own in pairs:
        copied.copy_(own)
    targets = (columns.index_select(0, owners) - origins).clamp_(0, size + 1)
    copy.scatter_(1, targets, values.index_select(0, owners))
    for copied, own in pairs:
        own.copy_(copied)


def fill_cells(logits: torch.Tensor, rows: _Array, columns: _Array, value: float) -> None:
    """Write one value at one or more places that the host knows. `rows` is in ascending order."""
    if has_index_put():
        cells = upload(rows * logits.stride(0) + columns * logits.stride(1), logits.device)
        _flat(logits).index_put_((cells,), logits.new_full(cells.shape, value))
    elif len(rows) <= _FEW_CELLS:
        for row, column in zip(rows.tolist(), columns.tolist(), strict=True):
            logits[row, column].fill_(value)
    else:
        counts = np.diff(rows.searchsorted(np.arange(rows[0], rows[-1] + 2)))
        padded = np.full((len(counts), counts.max()), -1, np.int32)
        padded[np.arange(counts.max()) < counts[:, None]] = columns
        values = logits.new_full(padded.shape, value)
        put_columns(logits[rows[0] : rows[-1] + 1], upload(padded, logits.device), values)
