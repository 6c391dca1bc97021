"""Logprobs and ranks of whole rows, from the best few logits, one sum and one count."""

import torch
from torch import Tensor

from ascend_patches.device import backend
from ascend_patches.features.step import plan
from ascend_patches.features.step.columns import OPERATION
from ascend_patches.features.step.ops import narrow

_KERNELS = "ascend_patches.features.step.kernels.logprobs"
Logprobs = tuple[Tensor, Tensor, Tensor]


def serves(count: int, vocab: int) -> bool:
    return 0 <= count <= min(vocab, plan.MAX_TOP_K)


def of_tokens(logits: Tensor, tokens: Tensor, count: int, mode: str) -> Logprobs:
    """Return ids and logprobs `[rows, 1 + count]`, the token's own first, and its rank `[rows]`."""
    preferred = _with_triton if narrow.suits_kernels(logits, count) else _with_torch
    normalise = mode.endswith("logprobs")
    return backend.run(OPERATION, preferred, _with_torch, logits, tokens, count, normalise)


def _with_triton(logits: Tensor, tokens: Tensor, count: int, normalise: bool) -> Logprobs:
    values, ids = narrow.unscaled_with_triton(logits, max(count, 1))
    rows = logits.shape[0]
    out = (
        tokens.new_empty((rows, 1 + count)),
        values.new_empty((rows, 1 + count)),
        values.new_empty(rows, dtype=torch.int64),
    )
    backend.kernels(_KERNELS).report(logits, tokens, values, ids, *out, normalise)
    return out


def _with_torch(logits: Tensor, tokens: Tensor, count: int, normalise: bool) -> Logprobs:
    values, best = narrow.best_with_torch(logits, max(count, 1))
    ids = torch.cat([tokens[:, None].long(), best.flip(1)[:, :count]], 1)
    scores, top = logits.gather(1, ids), values[:, -1:].float()
    ranks = (logits >= scores[:, :1]).sum(1, dtype=torch.float32).long()
    if normalise:
        scores = scores - top - (logits - top).exp_().sum(1, keepdim=True).log_()
    return ids.to(tokens.dtype), scores.float(), ranks
