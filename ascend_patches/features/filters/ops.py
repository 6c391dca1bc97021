"""Top-k, then top-p over what is left, as one cut-off a row.

It sorts and compares, and never scatters or gathers: CANN may give either to the slow AI CPU.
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
    ends = torch.arange(vocab, logits.numel() + vocab, vocab, device=logits.device)
    if k is not None:
        cutoff = _at(ascending, ends - k.long().clamp(1, vocab))
    if p is None:
        return logits.masked_fill_(logits < cutoff, -torch.inf)
    if k is not None:
        ascending.masked_fill_(ascending < cutoff, -torch.inf)
    mass_so_far = ascending.softmax(dim=-1, dtype=torch.float32).cumsum(dim=-1)
    # Counted from the top, so that a row with +inf, whose mass is NaN, keeps only its best.
    kept = (mass_so_far > 1 - p[:, None]).sum(dim=-1, dtype=torch.float32).clamp_(min=1)
    # Ascend's vector unit orders floats. A 310P's core casts between those and int32 only.
    last = ends - kept.int()
    cutoff, last_id = _at(ascending, last), _at(ids, last).int().float()
    loses_a_tie = torch.arange(vocab, dtype=torch.float32, device=logits.device) < last_id
    return logits.masked_fill_((logits < cutoff) | (loses_a_tie & (logits == cutoff)), -torch.inf)


def _at(rows: Tensor, cells: Tensor) -> Tensor:
    return rows.flatten().index_select(0, cells)[:, None]
