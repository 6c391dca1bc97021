"""Top-k, then top-p over what is left, as one cut-off a row.

It sorts and compares, and never scatters: a scatter over the vocabulary is slow on Ascend.
`reference.py` states the rule for ties.
"""

import torch
from torch import Tensor


def keep_top(logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
    """Set the other logits to -inf in place. `k` and `p` have one entry a row."""
    if k is None and p is None:
        return logits
    vocab = logits.shape[-1]
    # NaN would sort first and spoil every sum.
    ascending, ids = logits.masked_fill_(logits != logits, -torch.inf).sort(dim=-1, stable=True)
    if k is not None:
        cutoff = ascending.gather(1, vocab - k.long().clamp(1, vocab)[:, None])
    if p is None:
        return logits.masked_fill_(logits < cutoff, -torch.inf)
    if k is not None:
        ascending.masked_fill_(ascending < cutoff, -torch.inf)
    mass_so_far = ascending.softmax(dim=-1, dtype=torch.float32).cumsum(dim=-1)
    # Counted from the top, so that a row with +inf, whose mass is NaN, keeps only its best.
    last = vocab - (mass_so_far > 1 - p[:, None]).sum(dim=-1, keepdim=True).clamp_(min=1)
    cutoff, last_id = ascending.gather(1, last), ids.gather(1, last).float()
    # Ascend's vector unit orders floats, not integers.
    loses_a_tie = torch.arange(vocab, dtype=torch.float32, device=logits.device) < last_id
    return logits.masked_fill_((logits < cutoff) | (loses_a_tie & (logits == cutoff)), -torch.inf)
