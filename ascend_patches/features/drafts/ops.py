"""Speculative sampling's test: keep a draft with probability min(1, target / draft).

A request has one row of logits for each draft, and one more. Its random numbers depend on its
seed and its positions alone, and are the same on both back ends.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ascend_patches.device import backend

OPERATION = "draft_acceptance"
_KERNELS = f"{__package__}.kernels"


class Drafts(NamedTuple):
    input_ids: Tensor  # [rows]: the draft that a row judges is the next row's input
    positions: Tensor  # [rows]
    row_starts: Tensor  # [requests + 1]
    slots: Tensor  # [requests]
    temperatures: Tensor  # [slots]
    seeds: Tensor  # [slots], int64


class Scores(NamedTuple):
    """A model's logits, with contiguous `[rows, blocks]` summaries of each block of a row."""

    logits: Tensor  # the target's `[rows, vocab]`, or the draft model's `[slots, steps, vocab]`
    maxima: Tensor
    sums: Tensor  # of exp(logit - maximum); filled for random requests
    argmax: Tensor | None = None  # token ids; filled for greedy requests


class Verdict(NamedTuple):
    tokens: Tensor  # [requests, steps + 1]: the drafts, or a greedy request's best tokens
    accepted: Tensor  # [requests]
    target_lse: Tensor  # [requests]: log-sum-exp of the rejected row, for drawing its replacement
    draft_lse: Tensor


def accept(drafts: Drafts, target: Scores, draft: Scores | None, out: Verdict) -> None:
    """Fill `out`. With no `draft` scores, each draft was the only token that could be proposed."""
    backend.run(OPERATION, _with_triton, _with_torch, drafts, target, draft, out)


def warm(logits: Tensor, steps: int, blocks: int, with_draft_scores: bool) -> None:
    """Compile for steps like this row of `logits`, by judging a request that has no drafts."""

    def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
        return logits.new_zeros(shape, dtype=dtype)

    int32, int64, fp32 = (zeros(dtype, 1) for dtype in (torch.int32, torch.int64, torch.float32))
    row_starts = torch.arange(2, dtype=torch.int32, device=logits.device)
    summary = zeros(torch.float32, 1, blocks)
    draft = Scores(zeros(torch.float32, 1, steps, logits.shape[1]), summary, summary)
    accept(
        Drafts(int32, int64, row_starts, int32, fp32, int64),
        Scores(logits, summary, summary, zeros(torch.int64, 1, blocks)),
        draft if with_draft_scores else None,
        Verdict(zeros(torch.int64, 1, steps + 1), int32.clone(), fp32.clone(), fp32.clone()),
    )


def _with_triton(drafts: Drafts, target: Scores, draft: Scores | None, out: Verdict) -> None:
    backend.kernels(_KERNELS).apply(drafts, target, draft, out)


def _with_torch(drafts: Drafts, target: Scores, draft: Scores | None, out: Verdict) -> None:
    assert target.argmax is not None
    steps = torch.arange(out.tokens.shape[1] - 1, device=out.tokens.device)
    starts, slots = drafts.row_starts.long()[:, None], drafts.slots.long()[:, None]
    exists = starts[:-1] + steps < starts[1:] - 1
    rows = torch.where(exists, starts[:-1] + steps, 0)
    proposed = drafts.input_ids[rows + exists].long()
    tokens = proposed.clamp(0, target.logits.shape[1] - 1)

    lses = [_log_sum_exp(target, rows)]
    odds = target.logits[rows, tokens].float() - lses[0]
    if draft is not None:
        lses.append(_log_sum_exp(draft, rows))
        # CANN keeps an index on the AI core only if its tensors have one shape.
        odds -= draft.logits[torch.broadcast_tensors(slots, steps, tokens)].float() - lses[1]
    uniform = _uniform(drafts.seeds[slots], drafts.positions[rows])
    lucky = (proposed == tokens) & (odds > uniform.log())

    best = target.argmax[rows, target.maxima[rows].argmax(dim=-1)]
    greedy = drafts.temperatures[slots] == 0
    passes = exists & torch.where(greedy, best == proposed, lucky)
    accepted = ((~passes).float().cumsum(dim=1) == 0).sum(dim=1, keepdim=True)
    out.tokens[:, :-1] = torch.where(greedy, best, tokens)
    out.accepted.copy_(accepted[:, 0])
    for result, lse in zip((out.target_lse, out.draft_lse), lses, strict=False):
        result.copy_(lse.gather(1, accepted.clamp(max=len(steps) - 1))[:, 0])


def _log_sum_exp(scores: Scores, rows: Tensor) -> Tensor:
    return (scores.maxima[rows] + scores.sums[rows].log()).logsumexp(dim=-1)


def _uniform(seeds: Tensor, positions: Tensor) -> Tensor:
    """The kernel's SplitMix64. CANN shifts on the AI CPU, so it divides, and masks the sign."""
    bits = seeds + (positions.long() + 1) * -0x61C8864680B583EB
    bits = (bits ^ ((bits // 2**30) & 0x3FFFFFFFF)) * -0x40A7B892E31B1A47
    bits = (bits ^ ((bits // 2**27) & 0x1FFFFFFFFF)) * -0x6B2FB644ECCEEE15
    return (((bits // 2**41) & 0x7FFFFF).float() + 0.5) / 0x800000
