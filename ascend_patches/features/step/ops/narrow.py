"""Rows with a top-k: read the logits once to find the candidates, and do the rest on those.

The best `width` tokens all lie in the `width` blocks that have the highest maxima.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from ascend_patches.core import runtime
from ascend_patches.device import backend
from ascend_patches.features.step.columns import KERNEL_WIDTH, MARGIN, OPERATION, SCALE
from ascend_patches.features.step.plan import Group, Options, group_of

_KERNELS = "ascend_patches.features.step.kernels.candidates"
# A shorter row is sorted at once. A longer one has more blocks than a core's buffer holds.
KERNEL_VOCABULARIES = range(4096, (1 << 19) + 1)


def suits_kernels(logits: Tensor, width: int = 1) -> bool:
    return (
        logits.shape[1] in KERNEL_VOCABULARIES and logits.stride(1) == 1 and width <= KERNEL_WIDTH
    )


def draw(logits: Tensor, group: Group, uniforms: Tensor, dtype: torch.dtype) -> Tensor:
    """`logits [rows, vocab]` and `uniforms [rows]` to tokens `[rows]`."""
    preferred = _with_triton if suits_kernels(logits, group.size) else _with_torch
    return backend.run(OPERATION, preferred, _with_torch, logits, group, uniforms, dtype)


def best(logits: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """`best_with_torch`, on the back end that serves."""
    preferred = unscaled_with_triton if suits_kernels(logits, width) else best_with_torch
    return backend.run(OPERATION, preferred, best_with_torch, logits, width)


def kept(values: Tensor, group: Group) -> Tensor:
    """Scale the best logits `[rows, group.size]`, and put -inf for those that `draw` drops."""
    scaled = _within_k(values, group)
    dropped = _mass_so_far(scaled) <= group.mass_to_drop
    dropped[:, -1] = False
    return scaled.masked_fill_(dropped, -torch.inf)


def unscaled_with_triton(logits: Tensor, width: int) -> tuple[Tensor, Tensor]:
    table = _no_filter(width, logits.device).expand(logits.shape[0], -1)
    return best_with_triton(logits, table, width)


@functools.lru_cache(maxsize=32)
def _no_filter(width: int, device: torch.device) -> Tensor:
    return group_of(Options(*np.array([[1], [width], [1], [0], [0]])), width, device).table


def best_with_triton(logits: Tensor, table: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Like `best_with_torch`, but scaled, and with -inf for what top-k and min-p drop."""
    shape = (logits.shape[0], width)
    scaled, ids = table.new_empty(shape), table.new_empty(shape, dtype=torch.int32)
    backend.kernels(_KERNELS).select(logits, table, scaled, ids)
    return scaled, ids


def best_with_torch(logits: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Each row's best logits and their ids, in rising order of both. NaN counts as -inf."""
    rows, vocab = logits.shape
    # Both sorts are then about as long.
    block = 1 << round((vocab // width).bit_length() / 2)
    (blocks, rest), ids = divmod(vocab, block), None
    if blocks > 2 * width:
        body = (logits[:, :-rest] if rest else logits).unflatten(1, (blocks, block))
        chosen = body.amax(2).sort(dim=1, stable=True).indices[:, -width:]
        # Ascend's vector unit orders floats, not integers.
        chosen = chosen.float().sort(dim=1).values.long()
        values = body[numbered(rows, 1, logits.device), chosen].flatten(1)
        ids = numbered(blocks, block, logits.device)[chosen].flatten(1)
        if rest:
            values = torch.cat([values, logits[:, -rest:]], 1)
            ids = torch.cat([ids, numbered(1, vocab, logits.device)[:, -rest:].expand(rows, -1)], 1)
        logits = values
    values, order = without_nan(logits, torch.inf).sort(dim=1, stable=True)
    order = order[:, -width:]
    return values[:, -width:], order if ids is None else ids.gather(1, order)


@functools.lru_cache(maxsize=64)
def numbered(rows: int, columns: int, device: torch.device) -> Tensor:
    return torch.arange(rows * columns, device=device).view(rows, columns)


def without_nan(logits: Tensor, infinity: float) -> Tensor:
    """A copy with -inf for NaN, and `infinity` for +inf."""
    if runtime.profile.name == "310p":  # CANN has no NanToNum for it
        return logits.masked_fill(logits != logits, -torch.inf).clamp_(max=infinity)
    return logits.nan_to_num(-torch.inf, infinity, -torch.inf)


def _within_k(values: Tensor, group: Group) -> Tensor:
    """Scaled, and with -inf for what top-k and min-p drop."""
    dropped = values < values.gather(1, group.place_of_kth)
    if group.has_min_p:
        dropped |= values < values[:, -1:] + group.columns[MARGIN]
    return (values * group.columns[SCALE]).masked_fill_(dropped, -torch.inf)


def _mass_so_far(scaled: Tensor) -> Tensor:
    """The only arithmetic that rounds in its own way, so both back ends leave it to torch."""
    return scaled.softmax(1).cumsum(1)


def _with_triton(logits: Tensor, group: Group, uniforms: Tensor, dtype: torch.dtype) -> Tensor:
    scaled, ids = best_with_triton(logits, group.table, group.size)
    tokens = ids.new_empty(logits.shape[0], dtype=dtype)
    backend.kernels(_KERNELS).pick(_mass_so_far(scaled), ids, group.table, uniforms, tokens)
    return tokens


def _with_torch(logits: Tensor, group: Group, uniforms: Tensor, dtype: torch.dtype) -> Tensor:
    width = group.size
    values, ids = best_with_torch(logits, width)
    mass = _mass_so_far(_within_k(values, group))
    mass -= (mass * (mass <= group.mass_to_drop)).amax(1, keepdim=True)
    # Counted from the top, so that a row whose mass is NaN gives its best token.
    above = (mass > uniforms[:, None] * mass[:, -1:]).sum(1, keepdim=True, dtype=torch.float32)
    return ids.gather(1, (width - above.clamp_(min=1)).long())[:, 0].to(dtype)
