"""Processed logprobs: those of the distribution that each token was drawn from."""

import torch
from torch import Tensor

from ascend_patches.features.step.columns import MARGIN, SCALE
from ascend_patches.features.step.ops import logprobs, narrow
from ascend_patches.features.step.ops.logprobs import Logprobs
from ascend_patches.features.step.plan import Group, Plan


def of_tokens(
    logits: Tensor, plan: Plan, tokens: Tensor, count: int, mode: str, left: Tensor | None = None
) -> Logprobs:
    """Like `logprobs.of_tokens`. `left` holds the filtered logits of `plan.left_rows`."""
    if plan.order is None:
        if plan.narrow:
            return _of_candidates(logits, plan.narrow, tokens, count, mode)
        whole = _scaled(logits, plan.wide) if plan.wide else logits
        return logprobs.of_tokens(whole, tokens, count, mode)
    parts = [_of_candidates(logits, plan.narrow, tokens, count, mode)] if plan.narrow else []
    others = []
    if plan.wide:
        others.append((_scaled(logits[plan.wide_rows], plan.wide), plan.wide_rows))
    if plan.greedy_rows is not None:
        others.append((logits[plan.greedy_rows], plan.greedy_rows))
    if left is not None:
        others.append((left, plan.left_rows))
    parts += [logprobs.of_tokens(whole, tokens[rows], count, mode) for whole, rows in others]
    ids, scores, ranks = (torch.cat(column)[plan.order] for column in zip(*parts, strict=True))
    return ids, scores, ranks


def _of_candidates(logits: Tensor, group: Group, tokens: Tensor, count: int, mode: str) -> Logprobs:
    # The list may be longer than what is kept, and its ids must still differ.
    values, ids = narrow.best(logits, max(group.size, count))
    scores = narrow.kept(values[:, -group.size :], group)
    if mode.endswith("logprobs"):
        scores = scores.log_softmax(1)
    if count > group.size:
        scores = torch.cat([scores.new_full((len(ids), count - group.size), -torch.inf), scores], 1)
    ids, tokens = ids.to(tokens.dtype), tokens[:, None]
    own = scores.masked_fill(ids != tokens, -torch.inf).amax(1, keepdim=True)
    return (
        torch.cat([tokens, ids.flip(1)[:, :count]], 1),
        torch.cat([own, scores.flip(1)[:, :count]], 1),
        (scores >= own).sum(1, dtype=torch.float32).long(),
    )


def _scaled(logits: Tensor, group: Group) -> Tensor:
    """These rows have neither top-k nor top-p."""
    scaled = logits * group.columns[SCALE]
    if group.has_min_p:
        distances = logits - logits.amax(1, keepdim=True).float()
        scaled.masked_fill_(distances < group.columns[MARGIN], -torch.inf)
    return scaled
