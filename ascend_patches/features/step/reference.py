"""The right answer, in fp64."""

import math

import torch
from torch import Tensor

from ascend_patches.features.filters.reference import kept_by_reference
from ascend_patches.features.step.columns import GREEDY_BELOW
from ascend_patches.features.step.options import Options

# A token this near to an edge may fall either way.
_SLACK = 2e-4
SLACKS = (0, _SLACK, -_SLACK)


def probabilities(logits: Tensor, options: Options, slack: float = 0) -> Tensor:
    """Temperature, min-p, top-k and top-p, in vLLM's order. `slack` loosens min-p and top-p."""
    temperature, top_k, top_p, min_p = (torch.as_tensor(o).double()[:, None] for o in options)
    scaled = _banned_for_nan(logits)
    best = torch.zeros_like(scaled).scatter_(1, scaled.argmax(1, keepdim=True), 1)
    scaled = (scaled - scaled.amax(1, keepdim=True)) / temperature.clamp(min=GREEDY_BELOW)
    scaled[scaled.exp() < min_p * (1 - slack)] = -torch.inf
    # A sort takes longer than a decode step, so it gets only the tokens that top-k can keep.
    kth = scaled.topk(min(int(top_k.max()), scaled.shape[1]), sorted=False).values.amin(1, True)
    (ids,) = (scaled >= kth).any(0).nonzero(as_tuple=True)
    kept = torch.zeros_like(scaled, dtype=torch.bool)
    has_filter = (top_k < scaled.shape[1]).any() or (top_p < 1).any()
    limit = torch.where(top_p < 1, top_p + slack, 2)[:, 0]
    kept[:, ids] = kept_by_reference(scaled[:, ids], top_k[:, 0], limit) if has_filter else True
    return torch.where(temperature < GREEDY_BELOW, best, scaled.where(kept, -torch.inf).softmax(1))


def is_right(
    logits: Tensor, options: Options, token: int, uniforms: Tensor | None, block: int
) -> bool:
    """Hold one row's token to the two random numbers that drew it, if they are known.

    Candidates are drawn from the best down. Other rows draw a block, and then a token in it; with
    top-p, they try again if that token is outside the nucleus.
    """
    row = _banned_for_nan(logits)
    if row.max() == -torch.inf:
        return token == 0
    if not 0 <= token < len(row):
        return False
    if options.temperature[0] < GREEDY_BELOW:
        # Among greedy rows alone, the torch back end takes a NaN for the best, as the release does.
        return bool(token == row.argmax() or logits[token].isnan())
    loose = probabilities(row[None], options, _SLACK)[0]
    # Where top-p parts equal tokens, the torch back end may keep any of them.
    if not loose[row == row[token]].any():
        return False
    if uniforms is None:
        return True
    first, second = uniforms.tolist()
    tight = probabilities(row[None], options, -_SLACK)[0]
    for shares in (loose, tight):
        before, through = shares[row > row[token]].sum(), shares[row >= row[token]].sum()
        if before - 3 * _SLACK <= first <= through + 3 * _SLACK:
            return True
        if token in _picked(shares, first, second, block):
            return True
    whole = probabilities(row[None], options._replace(top_p=options.top_p * 0 + 1))[0]
    tried = _picked(whole, first, second, block)
    return token in tried or not tight[tried].all()


def _banned_for_nan(logits: Tensor) -> Tensor:
    return logits.cpu().double().nan_to_num(-torch.inf, 1e30, -torch.inf)


def _picked(shares: Tensor, first: float, second: float, block: int) -> list[int]:
    blocks = torch.nn.functional.pad(shares, (0, -len(shares) % block)).view(-1, block)
    return [
        number * block + lane
        for number in _near(blocks.sum(1), first)
        for lane in _near(blocks[number], second)
    ]


def _near(weights: Tensor, uniform: float) -> list[int]:
    shares = weights / weights.sum()
    through = shares.cumsum(0)
    is_near = (through - shares - _SLACK <= uniform) & (uniform <= through + _SLACK)
    places: list[int] = (is_near & (shares > 0)).nonzero()[:, 0].tolist()
    return places


def logprob_is_right(meant: list[Tensor], token: int, score: float, rank: int, mode: str) -> bool:
    """`meant` holds the model's logits, or the filtered ones with each edge that is near."""
    rows = _banned_for_nan(torch.stack(meant))
    scores = (rows.log_softmax(1) if mode.endswith("logprobs") else rows)[:, token].tolist()
    own = rows[:, token].max()
    least, most = (rows >= own).sum(1).min(), (rows >= own - 1e-5).sum(1).max()
    is_near = any(math.isclose(each, score, rel_tol=1e-3, abs_tol=1e-3) for each in scores)
    return is_near and bool(least <= rank <= most)
