"""Rows with no top-k: draw a block by its mass, and then a token inside it.

For top-p, several tokens are drawn from the whole row, and the first one inside the nucleus is
taken. That is a draw from the nucleus, however wide it is, and needs no sort.
"""

import torch
from torch import Tensor

from ascend_patches.device import backend
from ascend_patches.features.step.columns import MARGIN, OPERATION, SCALE, TOP_P, WHOLE, WIDE_BLOCK
from ascend_patches.features.step.ops.narrow import numbered, suits_kernels, without_nan
from ascend_patches.features.step.plan import Group

_KERNELS = "ascend_patches.features.step.kernels.wide"
# A product with this is the next fp32 number down.
_ONE_STEP_DOWN = 1 - 2.0**-24


def draw(logits: Tensor, group: Group, uniforms: Tensor) -> Tensor:
    """`logits [rows, vocab]` and `uniforms [2 * rows * tries]` to tokens `[rows]`, as int64."""
    rows, vocab = logits.shape
    weights = group.table.new_empty((rows, -(-vocab // WIDE_BLOCK), WIDE_BLOCK))
    preferred = _with_triton if suits_kernels(logits) else _with_torch
    return backend.run(OPERATION, preferred, _with_torch, logits, group, uniforms, weights)


def _weigh(distances: Tensor) -> tuple[Tensor, Tensor]:
    """Turn them into weights in place, and return each block's mass and the running sum of those.

    This rounds in its own way, so both back ends leave it to torch.
    """
    masses = distances.exp_().sum(2)
    return masses, masses.cumsum(1)


def _with_triton(logits: Tensor, group: Group, uniforms: Tensor, weights: Tensor) -> Tensor:
    kernels, shape = backend.kernels(_KERNELS), (logits.shape[0], group.size)
    kernels.spread(logits, group.table, weights)
    masses, so_far = _weigh(weights)
    chosen = weights.new_empty(shape, dtype=torch.int32)
    inside = weights.new_empty((*shape, WIDE_BLOCK))
    kernels.draw_blocks(weights, masses, so_far, uniforms, chosen, inside)
    inverses = so_far[:, -1].reciprocal() if group.size > 1 else masses  # one try is not tested
    tokens = weights.new_empty(shape[0], dtype=torch.int64)
    kernels.draw_tokens(weights, chosen, inside.cumsum(2), uniforms, inverses, group.table, tokens)
    return tokens


def _with_torch(logits: Tensor, group: Group, uniforms: Tensor, weights: Tensor) -> Tensor:
    _spread(logits, group, weights.flatten(1))
    masses, so_far = _weigh(weights)
    for_blocks, for_tokens = uniforms.view(2, -1, group.size, 1)
    chosen = _draw(masses[:, None], so_far[:, None], for_blocks)
    inside = weights[numbered(len(logits), 1, logits.device), chosen]
    lanes = _draw(inside, inside.cumsum(2), for_tokens)
    tries = torch.add(lanes, chosen, alpha=WIDE_BLOCK)
    if group.size == 1:
        return tries[:, 0]
    unit = so_far[:, -1].reciprocal()[:, None, None] * WHOLE
    pivots = inside.gather(2, lanes[:, :, None])
    later = numbered(1, WIDE_BLOCK, logits.device) > lanes[:, :, None]
    ties = ((inside == pivots) & later).sum(2, dtype=torch.int32) * (pivots * unit).int()[:, :, 0]
    room = (group.columns[TOP_P] * WHOLE).int() - ties
    return _first_inside(weights, (weights * unit).int(), tries, chosen, pivots[:, :, 0], room)


def _spread(logits: Tensor, group: Group, out: Tensor) -> None:
    """Fill `out` with each logit's scaled distance from the best; -inf if dropped, or padding."""
    vocab, largest = logits.shape[1], torch.finfo(logits.dtype).max
    logits, body = without_nan(logits, largest), out[:, :vocab]
    torch.sub(logits, logits.amax(1, keepdim=True).clamp_(min=-largest).float(), out=body)
    if vocab < out.shape[1]:
        out[:, vocab:] = -torch.inf
    if group.has_min_p:
        out.masked_fill_(out < group.columns[MARGIN], -torch.inf)
    out.mul_(group.columns[SCALE])


def _draw(masses: Tensor, so_far: Tensor, uniforms: Tensor) -> Tensor:
    # A parallel sum can step up where the mass is 0, and a banned token must never be drawn.
    so_far = so_far * (masses > 0)
    return (so_far > uniforms * so_far.amax(2, keepdim=True)).float().argmax(2)


def _first_inside(
    weights: Tensor, shares: Tensor, tries: Tensor, blocks: Tensor, pivots: Tensor, room: Tensor
) -> Tensor:
    """Rank the tries, and find by binary search how many are inside. With none, take the last.

    A try is inside if its betters hold less than its `room`, which allows for those in its block
    that tie with it. Of equal tokens the higher id is the better one.
    """
    count, device = tries.shape[1], tries.device
    by_id = tries.float().sort(dim=1, descending=True, stable=True).indices
    ranked = by_id.gather(1, pivots.gather(1, by_id).sort(dim=1, descending=True, stable=True)[1])
    later = numbered(1, weights.shape[1], device) > blocks[:, :, None]
    floors = torch.where(later, (pivots * _ONE_STEP_DOWN)[:, :, None], pivots[:, :, None])
    rows, inside = numbered(len(tries), 1, device), tries.new_zeros(len(tries), 1)
    for step in (1 << power for power in reversed(range(count.bit_length()))):
        nth = ranked[:, step - 1 :].gather(1, inside)
        better = weights > floors[rows, nth].mT
        mass = torch.where(better, shares, 0).sum((1, 2), dtype=torch.int32)
        inside.add_(mass[:, None] < room.gather(1, nth), alpha=step)
    outside = numbered(1, count, device) >= inside
    first = ranked.float().masked_fill_(outside, count - 1).amin(1, keepdim=True)
    return tries.gather(1, first.long())[:, 0]
