"""Walks each request's drafts, and stops at the first one that the target model rejects."""

from __future__ import annotations

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from ascend_patches.device.bounds import clamp
from ascend_patches.device.launch import launch, programs_for

if TYPE_CHECKING:
    from ascend_patches.features.drafts.ops import Drafts, Scores, Verdict


@triton.jit
def _uniform(seed, position):
    """SplitMix64, in (0, 1). Ascend's `tl.rand` takes no scalar, and 64-bit scalars are cheap."""
    bits = seed + (position + 1) * -0x61C8864680B583EB
    bits = (bits ^ ((bits >> 30) & 0x3FFFFFFFF)) * -0x40A7B892E31B1A47
    bits = (bits ^ ((bits >> 27) & 0x1FFFFFFFFF)) * -0x6B2FB644ECCEEE15
    return (((bits >> 41) & 0x7FFFFF).to(tl.int32).to(tl.float32) + 0.5) / 0x800000


@triton.jit
def _log_sum_exp(maxima, sums, row, blocks, BLOCKS: tl.constexpr):
    lanes = tl.arange(0, BLOCKS)
    tops = tl.load(maxima + row * blocks + lanes, mask=lanes < blocks, other=-float("inf"))
    totals = tl.load(sums + row * blocks + lanes, mask=lanes < blocks, other=0.0)
    top = tl.max(tops, axis=0)
    return top + tl.log(tl.sum(totals * tl.exp(tops - top), axis=0))


@triton.jit
def _best_block(maxima, row, blocks, BLOCKS: tl.constexpr):
    """The first of the highest. Ascend's `tl.argmax` can be miscompiled."""
    lanes = tl.arange(0, BLOCKS)
    tops = tl.load(maxima + row * blocks + lanes, mask=lanes < blocks, other=-float("inf"))
    best = tl.min(tl.where(tops == tl.max(tops, axis=0), lanes.to(tl.float32), BLOCKS * 1.0))
    return tl.minimum(best.to(tl.int32), blocks - 1)


@triton.jit(do_not_specialize=["requests"])
def accept_drafts(
    tokens, tokens_stride, accepted_out, target_lse_out, draft_lse_out,
    target, target_stride, target_maxima, target_sums, target_argmax,
    draft, draft_slot_stride, draft_step_stride, draft_maxima, draft_sums,
    input_ids, positions, row_starts, slots, temperatures, seeds, requests, blocks, vocab,
    BLOCKS: tl.constexpr, HAS_DRAFT: tl.constexpr,
):  # fmt: skip
    """Shapes as in ops.py. Every access is a scalar or one contiguous row."""
    for request in range(tl.program_id(0), requests, tl.num_programs(0)):
        slot = tl.load(slots + request).to(tl.int64)
        start = tl.load(row_starts + request)
        drafts = tl.load(row_starts + request + 1) - start - 1
        greedy = tl.load(temperatures + slot) == 0.0
        seed = tl.load(seeds + slot)
        accepted = 0
        target_lse = 0.0
        draft_lse = 0.0
        for step in range(drafts):
            if accepted == step:
                row = (start + step).to(tl.int64)
                token = tl.load(input_ids + row + 1).to(tl.int64)
                if greedy:
                    best = _best_block(target_maxima, row, blocks, BLOCKS)
                    kept = tl.load(target_argmax + row * blocks + best)
                    passes = kept == token
                else:
                    kept = clamp(token, 0, vocab - 1)  # -1 pads a request with fewer drafts
                    target_lse = _log_sum_exp(target_maxima, target_sums, row, blocks, BLOCKS)
                    odds = tl.load(target + row * target_stride + kept).to(tl.float32) - target_lse
                    if HAS_DRAFT:
                        draft_lse = _log_sum_exp(draft_maxima, draft_sums, row, blocks, BLOCKS)
                        cell = draft + slot * draft_slot_stride + step * draft_step_stride + kept
                        odds -= tl.load(cell).to(tl.float32) - draft_lse
                    uniform = _uniform(seed, tl.load(positions + row).to(tl.int64))
                    passes = tl.where(token != kept, -float("inf"), odds) > tl.log(uniform)
                tl.store(tokens + request * tokens_stride + step, kept)
                accepted += passes.to(tl.int32)
        tl.store(accepted_out + request, accepted)
        tl.store(target_lse_out + request, target_lse)
        tl.store(draft_lse_out + request, draft_lse)


def apply(drafts: Drafts, target: Scores, draft: Scores | None, out: Verdict) -> None:
    requests, blocks = out.tokens.shape[0], target.maxima.shape[1]
    other = draft or target
    launch(
        accept_drafts, min(requests, programs_for(out.tokens.device)),
        out.tokens, out.tokens.stride(0), out.accepted, out.target_lse, out.draft_lse,
        target.logits, target.logits.stride(0), target.maxima, target.sums, target.argmax,
        other.logits, other.logits.stride(0), other.logits.stride(1), other.maxima, other.sums,
        *drafts, requests, blocks, target.logits.shape[1],
        max(1 << (blocks - 1).bit_length(), 8), draft is not None,
    )  # fmt: skip
