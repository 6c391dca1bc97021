"""The torch back end's three ways to draw. Each takes rows of one kind, with no NaN.

Every operator here stays on the AI core, on a 310P too: tests hold them to CANN's rules.
"""

import torch
from torch import Tensor

# How many of a row's best tokens `from_the_best` holds. Half of that is left for ties.
CANDIDATES = 256
BLOCK = 128
# A product with this is the next fp32 number down.
_ONE_STEP_DOWN = 1 - 2.0**-24


def from_the_best(
    logits: Tensor, scale: Tensor, kth: Tensor | slice, top_p: Tensor, margin: Tensor | None,
    uniform: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """For rows with a small top-k. All are `[rows, 1]`, as are the tokens and the best logits."""
    values, ids = logits.topk(min(CANDIDATES, logits.shape[1]))
    best, floor = values[:, :1], values[:, kth] if isinstance(kth, slice) else _at(values, kth)
    if margin is not None:
        floor = torch.maximum(floor, best + margin)
    so_far = (values * scale).masked_fill_(values < floor, -torch.inf).softmax(1).cumsum(1)
    kept = so_far.masked_fill(so_far < top_p, 1).amin(1, keepdim=True)
    place = so_far.addcmul_(uniform, kept, value=-1).sign_().argmax(1, keepdim=True)
    return _at(ids, place) * (best != -torch.inf), best


def from_all(weights: Tensor, uniforms: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
    """Draw a block of `weights [rows, blocks, BLOCK]` by its mass, and then a token in it.

    `uniforms` is `[2, rows, tries, 1]`, and `rows [rows, tries]` numbers the rows. Return each
    try's token and block, that block's weights, and the try's lane in it.
    """
    blocks = _place(weights.sum(2)[:, None], uniforms[0])
    inside = weights[rows, blocks]
    lanes = _place(inside, uniforms[1])
    return torch.add(lanes, blocks, alpha=BLOCK), blocks, inside, lanes


def from_the_nucleus(
    weights: Tensor, uniforms: Tensor, rows: Tensor, top_p: Tensor, numbers: Tensor
) -> Tensor:
    """Draw several tokens from the whole row, and take the first that top-p keeps.

    That is a draw from the nucleus, however wide it is. The tries are ranked, and a bisection
    finds how many are inside. `numbers` counts from 0, in int64.
    """
    tries, blocks, inside, lanes = from_all(weights, uniforms, rows)
    own = _at(inside.flatten(0, 1), lanes.view(-1, 1)).view(*tries.shape, 1)
    # Of equal tokens the higher id is the better one: in later blocks, and later in its own.
    floors = torch.where(numbers[: weights.shape[1]] > blocks[..., None], own * _ONE_STEP_DOWN, own)
    ties = (inside == own) & (numbers[:BLOCK] > lanes[..., None])
    room = torch.addcmul(top_p, own[..., 0], ties.sum(2, dtype=torch.float32), value=-1)
    by_id = tries.int().float().sort(dim=1, descending=True, stable=True).indices
    ranked = _at(by_id, _at(own[..., 0], by_id).sort(dim=1, descending=True, stable=True).indices)
    limits = torch.cat([floors, room[..., None]], 2)[rows, ranked]
    count, found = tries.shape[1], numbers[:1].expand(len(tries), 1)
    for step in (1 << power for power in reversed(range(count.bit_length()))):
        limit = limits[:, step - 1 :][rows[:, :1], found][:, 0]
        better = (weights * (weights > limit[:, :-1, None])).sum((1, 2))
        found = torch.add(found, (better < limit[:, -1])[:, None], alpha=step)
    # With none inside, the last one stands.
    first = torch.where(numbers[:count] < found, ranked, count - 1).int().amin(1, keepdim=True)
    return _at(tries, first.long())


def _place(weights: Tensor, uniforms: Tensor) -> Tensor:
    """A parallel sum can step up where the weight is 0, and such a place must never be drawn."""
    so_far = weights.cumsum(2)
    past = torch.addcmul(so_far, uniforms, so_far[..., -1:], value=-1)
    return torch.minimum(past, weights).sign_().argmax(2)


def _at(table: Tensor, columns: Tensor) -> Tensor:
    return table.gather(1, columns)
