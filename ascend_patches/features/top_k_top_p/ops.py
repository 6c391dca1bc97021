"""Top-k, then top-p over what is left, as one cut-off a row.

It sorts and compares, and never scatters: a scatter over the vocabulary is slow on Ascend. Tokens
that tie with the last one kept are kept too.
"""

import torch
from torch import Tensor


def keep_top(logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
    """Set the other logits to -inf in place. `k` and `p` have one entry a row."""
    if k is None and p is None:
        return logits
    vocab = logits.shape[-1]
    ascending = logits.sort(dim=-1).values
    if k is not None:
        cutoff = ascending.gather(1, vocab - k.long().clamp(1, vocab)[:, None])
    if p is not None:
        if k is not None:
            ascending.masked_fill_(ascending < cutoff, -torch.inf)
        mass_so_far = ascending.softmax(dim=-1, dtype=torch.float32).cumsum(dim=-1)
        dropped = (mass_so_far <= 1 - p[:, None]).sum(dim=-1, keepdim=True)
        cutoff = ascending.gather(1, dropped.clamp_(max=vocab - 1))
    return logits.masked_fill_(logits < cutoff, -torch.inf)
