"""The right answer, in fp64.

Ties are as in vLLM's torch filter and the chip's own operator. Top-k keeps every token that ties
with the k-th. Top-p keeps no more than it needs, and of equal tokens prefers the higher id.
"""

import torch
from torch import Tensor


def kept_by_reference(logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
    """Take tokens from the best down, while less than p is taken. NaN counts as banned."""
    wide = logits.double().masked_fill(logits.isnan(), -torch.inf)
    ranked, order = (part.flip(-1) for part in wide.sort(dim=-1, stable=True))
    kept = ranked > -torch.inf
    if k is not None:
        kept &= ranked >= ranked.gather(1, k.long().clamp(1, ranked.shape[1])[:, None] - 1)
    if p is not None:
        mass = ranked.masked_fill(~kept, -torch.inf).softmax(dim=-1)
        kept[:, 1:] &= mass.cumsum(dim=-1)[:, :-1] < p[:, None]
    return kept.scatter(1, order, kept)
