"""The torch back end's three ways to draw. Each takes rows of one kind, with no NaN.

Every operator here stays on the AI core, on a 310P too: tests hold them to CANN's rules.
"""

import torch
from torch import Tensor

from ascend_patches.features.step.torch_groups import BLOCK, CANDIDATES, Group

# A product with this is the next fp32 number down.
_ONE_STEP_DOWN = 1 - 2.0**-24


def from_the_best(
    logits: Tensor, group: Group, uniform: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """For rows with a small top-k. The tokens are `[rows, 1]`, and the best logits `[rows]`."""
    values, ids = logits.topk(min(CANDIDATES, logits.shape[1]))
    best, kth = values.narrow(1, 0, 1), group.top_k
    floor = values.narrow(1, kth - 1, 1) if isinstance(kth, int) else values.gather(1, kth - 1)
    if group.margin is not None:
        floor = torch.maximum(floor, best + group.margin)
    so_far = (values * group.scale).masked_fill_(values < floor, -torch.inf).softmax(1).cumsum(1)
    kept = so_far.masked_fill(so_far < group.top_p, 1).amin(1, keepdim=True)
    tokens = ids.gather(1, so_far.addcmul_(uniform, kept, value=-1).sign_().argmax(1, keepdim=True))
    out = tokens if dtype is tokens.dtype else torch.empty_like(tokens, dtype=dtype)
    return torch.mul(tokens, best != -torch.inf, out=out), best.squeeze(1)


def from_all(weights: Tensor, group: Group, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Draw a block of `weights` by its mass, and then a token in it.

    `uniforms` is `[2, rows, tries, 1]`. The tokens are `[rows, 1]`, and the masses `[rows, 1, 1]`.
    """
    if spare := -weights.shape[1] % BLOCK:
        weights = torch.nn.functional.pad(weights, (0, spare))
    weights, (first, second) = weights.view(weights.shape[0], -1, BLOCK), uniforms.unbind()
    blocks, mass = _place(weights.sum(2).unsqueeze(1), first)
    inside = weights[group.by_try, blocks]
    lanes, _ = _place(inside, second)
    tries = torch.add(lanes, blocks, alpha=BLOCK)
    if tries.shape[1] == 1:
        return tries, mass
    blocks, lanes = blocks.unsqueeze(2), lanes.unsqueeze(2)
    own = inside.flatten(0, 1).gather(1, lanes.view(-1, 1)).view(lanes.shape)
    # Of equal tokens the higher id is the better one: in later blocks, and later in its own.
    under = own * _ONE_STEP_DOWN
    floors = torch.where(group.blocks > blocks, under, own)
    ties = ((inside == own) & (group.lanes > lanes)).sum(2, keepdim=True, dtype=torch.float32)
    room = torch.addcmul(mass * group.top_p.unsqueeze(2), own, ties, value=-1)
    beats = own.mT > torch.where(tries.unsqueeze(1) > tries.unsqueeze(2), under, own)
    merits = beats.sum(1, dtype=torch.float32)
    limits = torch.cat([merits.unsqueeze(2), room, floors], 2)
    ranked = limits[group.by_try, merits.sort(dim=1, descending=True).indices]
    least = _last_in_the_nucleus(weights, ranked, group.zero)
    return tries.gather(1, torch.minimum(merits, least).argmax(1, keepdim=True)), mass


def _last_in_the_nucleus(weights: Tensor, ranked: Tensor, zero: Tensor) -> Tensor:
    """The first try that top-p keeps is a draw from the nucleus, however wide that is.

    `ranked [rows, tries]` holds, from the best try down: its merit, the mass that better tokens
    may have, and each block's floor for those. Bisect, and return the merit of the last that is
    kept. If none is, the best stands.
    """
    while (half := ranked.shape[1] // 2) > 0:
        better, worse = ranked.split(half, 1)
        _, room, floors = worse.select(1, 0).unsqueeze(2).tensor_split((1, 2), 1)
        above = torch.where(weights > floors, weights, zero).sum((1, 2), keepdim=True)
        ranked = torch.where(above < room, worse, better)
    return ranked.select(2, 0)


def _place(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """A parallel sum can step up where the weight is 0, and such a place must never be drawn."""
    so_far = weights.cumsum(2)
    mass = so_far.narrow(2, -1, 1)
    past = torch.addcmul(so_far, uniforms, mass, value=-1)
    return torch.minimum(past, weights).sign_().argmax(2), mass
