"""Raw logprobs and ranks, from a row's best few logits, one sum and one count."""

import functools

import numpy as np
import torch
from torch import Tensor

from ascend_patches.device import backend
from ascend_patches.features.step import plan
from ascend_patches.features.step.columns import OPERATION
from ascend_patches.features.step.ops import narrow

_KERNELS = "ascend_patches.features.step.kernels.logprobs"
# vLLM's modes that report the model's own logits, and whether they normalise them.
NORMALISES = {"raw_logprobs": True, "raw_logits": False}
Logprobs = tuple[Tensor, Tensor, Tensor]


def serves(mode: str, count: int, vocab: int) -> bool:
    return mode in NORMALISES and 0 <= count <= min(vocab, plan.MAX_TOP_K)


def of_tokens(logits: Tensor, tokens: Tensor, count: int, mode: str) -> Logprobs:
    """Return ids and logprobs `[rows, 1 + count]`, the token's own first, and its rank `[rows]`."""
    preferred = _with_triton if narrow.suits_kernels(logits, count) else _with_torch
    return backend.run(OPERATION, preferred, _with_torch, logits, tokens, count, NORMALISES[mode])


@functools.lru_cache(maxsize=32)
def _unscaled(width: int, device: torch.device) -> Tensor:
    options = plan.Options(*np.array([[1], [width], [1], [0], [0]]))
    return plan.group_of(options, width, device).table


def _with_triton(logits: Tensor, tokens: Tensor, count: int, normalise: bool) -> Logprobs:
    rows, width = logits.shape[0], max(count, 1)
    table = _unscaled(width, logits.device).expand(rows, -1)
    best = narrow.best_with_triton(logits, table, width)
    shape = (rows, 1 + count)
    out = (
        tokens.new_empty(shape),
        table.new_empty(shape),
        table.new_empty(rows, dtype=torch.int64),
    )
    backend.kernels(_KERNELS).report(logits, tokens, *best, *out, normalise)
    return out


def _with_torch(logits: Tensor, tokens: Tensor, count: int, normalise: bool) -> Logprobs:
    values, best = narrow.best_with_torch(logits, max(count, 1))
    ids = torch.cat([tokens[:, None].long(), best.flip(1)[:, :count]], 1)
    scores, top = logits.gather(1, ids), values[:, -1:].float()
    ranks = (logits >= scores[:, :1]).sum(1, dtype=torch.float32).long()
    if normalise:
        scores = scores - top - (logits - top).exp_().sum(1, keepdim=True).log_()
    return ids.to(tokens.dtype), scores.float(), ranks
