"""Holds a live row's token to the reference, given the random number that drew it."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ascend_patches.features.step import ops, reference
from ascend_patches.features.step.plan import GREEDY_BELOW, Options, Plan
from ascend_patches.harness import audits
from ascend_patches.harness.audits import Call, Comparison
from ascend_patches.harness.replacing import replaced

# A token this near to an edge may fall either way.
_SLACK = 2e-4


def of_step(call: Call, number: int, *_: Any, **__: Any) -> Comparison | None:
    draw, comparisons = ops.draw, []

    def watched(logits: Tensor, plan: Plan, uniforms: Tensor, *rest: Any) -> Tensor:
        tokens = draw(logits, plan, uniforms, *rest)
        comparisons.append(partial(_start, number, logits, plan, uniforms, tokens))
        return tokens

    with replaced(ops, "draw", watched):
        call()
    return comparisons[0]() if comparisons else None


def _start(number: int, logits: Tensor, plan: Plan, uniforms: Tensor, tokens: Tensor) -> Comparison:
    """One row, since each costs passes over the vocabulary on the host."""
    ours = np.delete(np.arange(plan.rows), [] if plan.left is None else plan.left)
    row, device = int(ours[number % len(ours)]), logits.device
    options = plan.options.of_rows(np.array([row]))
    width = plan.narrow.size if plan.narrow and options.top_k[0] < logits.shape[1] else 0
    wanted = (logits[row : row + 1], tokens[row], *([uniforms[row]] if width else []))
    copies = (audits.download(tensor, device) for tensor in wanted)
    return audits.later(partial(_is_wrong, options, width), device, *copies)


def _is_wrong(
    options: Options, width: int, logits: Tensor, token: Tensor, uniform: Tensor | None = None
) -> int | None:
    row = logits[0].float()
    if not row.max().isfinite():  # no token is the right one
        return None
    if not 0 <= token < len(row):
        return 1
    if options.temperature[0] < GREEDY_BELOW:
        return int(row[token] < row.max())
    if uniform is None:
        return int(_is_dropped(options, row, token))
    # The reference sorts, which for a whole row takes longer than a decode step.
    (ids,) = (row >= row.topk(int(options.top_k[0])).values[-1]).nonzero(as_tuple=True)
    if token not in ids:
        return 1
    row, token = row[ids], (ids < token).sum()

    def probabilities(slack: float) -> Tensor:
        eased = options._replace(min_p=options.min_p * (1 - slack))
        return reference.probabilities(row[None], eased, slack)[0]

    if not probabilities(_SLACK)[token] > 0:
        return 1
    # With more ties than there is room for, the step keeps only some of them.
    if len(row) > width:
        return 0
    worse = (row < row[token]) | ((row == row[token]) & (torch.arange(len(row)) < token))
    for shares in map(probabilities, (0, _SLACK / 20, -_SLACK / 20)):
        if -_SLACK <= uniform - shares[worse].sum() <= shares[token] + _SLACK:
            return 0
    return 1


def _is_dropped(options: Options, row: Tensor, token: Tensor) -> bool:
    """For a row with no top-k. Of equal tokens, top-p prefers the higher id."""
    weights = ((row.double() - row.max()) / float(options.temperature[0])).exp()
    weights[weights < float(options.min_p[0]) * (1 - _SLACK)] = 0
    better = row > row[token]
    better[token + 1 :] |= row[token + 1 :] == row[token]
    is_outside = (weights * better).sum() / weights.sum() >= float(options.top_p[0]) + _SLACK
    return bool(is_outside or not weights[token] > 0)
