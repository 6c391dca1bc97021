"""Checks draft tokens that come with no probabilities of their own.

Such a draft is accepted with the probability that the model gives it, and otherwise replaced by a
draw from the other tokens. One plain draw for each row does both: the draft stands if it is drawn.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ascend_patches.device.tensors import upload
from ascend_patches.features.step.plan import Array

NO_TOKEN = -1


@dataclass(frozen=True)
class Layout:
    """All are `[requests, places]`, and the last two have no column for the last place."""

    rows: Tensor  # each place's row of logits
    drafts: Tensor  # where its draft token is
    unused: Tensor  # whether the request has no draft token for it


def layout(counts: Array, first_drafts: Array, places: int, device: torch.device) -> Layout:
    """A request has a row for each of its `counts` draft tokens, and one more."""
    nth, counts = np.arange(places), counts[:, None]
    rows = (counts + 1).cumsum(0) - counts - 1 + np.minimum(nth, counts)
    unused = nth[:-1] >= counts
    drafts = np.where(unused, 0, first_drafts[:, None] + nth[:-1])
    return Layout(*(upload(part, device) for part in (rows, drafts, unused)))


def accept(tokens: Tensor, draft_tokens: Tensor, layout: Layout) -> Tensor:
    """One token a row, to `[requests, places]` that end after the first that is not its draft."""
    drawn = tokens[layout.rows]
    ends = (drawn[:, :-1] != draft_tokens[layout.drafts]) | layout.unused
    drawn[:, 1:].masked_fill_(ends.float().cumsum(1) > 0, NO_TOKEN)
    return drawn
