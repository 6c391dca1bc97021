"""Logprobs and ranks, from the figures that `scan` has noted of the unedited logits."""

import triton
import triton.language as tl

from ascend_patches.device.bounds import clamp
from ascend_patches.features.step.kernels.reading import (
    LOWEST,
    MASSES,
    MAXIMA,
    NOTHING,
    RAW,
    SCORED,
    WIDTH,
    figures,
    finite,
    is_drawn_raw,
)
from ascend_patches.features.step.kernels.searching import split, take


@triton.jit(do_not_specialize=["tokens", "rows", "count", "normalises", "is_raw"])
def score(
    logits, stride, table, stats, tokens, ids, scores, ranks, rows, count, normalises, is_raw,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Fill `ids` and `scores [rows, 1 + count]`, the token's own first, and `ranks [rows]`.

    A row that is not scored gets zeros.
    """
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        raw, out = logits + tl.cast(row, tl.int64) * stride, row * (count + 1)
        if tl.load(table + row * WIDTH + SCORED) > 0:
            part = RAW * 1
            if (is_raw != 0) & is_drawn_raw(table + row * WIDTH, VOCAB):
                part = 0
            left = figures(stats, row, part + MAXIMA, VOCAB, BLOCK, BLOCKS)
            masses = tl.maximum(figures(stats, row, part + MASSES, VOCAB, BLOCK, BLOCKS), 0.0)
            top = tl.max(left)
            spread = tl.where(normalises != 0, tl.log(tl.sum(masses * tl.exp(left - top))), 0.0)
            origin = tl.where(normalises != 0, top, 0.0)
            token = clamp(tl.load(tokens + row), 0, VOCAB - 1)
            own = finite(tl.load(raw + token).to(tl.float32))
            rank, _, _ = split(raw, raw, raw, raw, raw, 0, left, top, 0.0, own, VOCAB, BLOCK)
            tl.store(ranks + row, tl.minimum(rank, VOCAB * 1.0).to(tl.int32))
            tl.store(ids + out, token.to(ids.dtype.element_ty))
            tl.store(scores + out, tl.where(own > LOWEST, own - origin - spread, float("-inf")))
            last, last_id = NOTHING * 1.0, 0.0
            for nth in range(1, count + 1):
                best = tl.max(left)
                under = tl.where(best == last, last_id, VOCAB * 1.0)
                last_id, left = take(raw, raw, raw, raw, raw, 0, left, best, under, VOCAB, BLOCK)
                last = best
                tl.store(ids + out + nth, last_id.to(tl.int32).to(ids.dtype.element_ty))
                logprob = tl.where(best > LOWEST, best - origin - spread, float("-inf"))
                tl.store(scores + out + nth, logprob)
        else:
            tl.store(ranks + row, 0)
            for nth in range(count + 1):
                tl.store(ids + out + nth, 0)
                tl.store(scores + out + nth, 0.0)
