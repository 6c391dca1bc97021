"""The right answer, in fp64."""

import torch
from torch import Tensor


def kept_by_reference(logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
    """Take tokens from the best down, while fewer than k and less than p are taken."""
    ranked, order = logits.double().sort(dim=-1, descending=True)
    kept = torch.ones_like(ranked, dtype=torch.bool)
    if k is not None:
        kept = torch.arange(ranked.shape[1]) < k[:, None]
    if p is not None:
        mass = ranked.masked_fill(~kept, -torch.inf).softmax(dim=-1)
        kept &= mass.cumsum(dim=-1) - mass < p[:, None]
    return kept.scatter(1, order, kept)
