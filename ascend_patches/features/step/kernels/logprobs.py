"""One pass over each row, for its log-sum-exp and a rank. No token depends on it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from ascend_patches.device.bounds import clamp
from ascend_patches.device.launch import launch, programs_for
from ascend_patches.features.step.kernels.candidates import ROW_WARPS, row_tile

if TYPE_CHECKING:
    from torch import Tensor


@triton.jit(do_not_specialize=["width", "count", "rows", "normalise"])
def report_logprobs(
    logits, stride, tokens, best, best_ids, width, ids, scores, ranks, count, rows, vocab,
    normalise, TILE: tl.constexpr,
):  # fmt: skip
    """`best [rows, width]` rise. `ids` and `scores [rows, 1 + count]` fall, after the token's."""
    lanes = tl.arange(0, TILE)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        start, token = logits + tl.cast(row, tl.int64) * stride, tl.load(tokens + row)
        last, out = row * width + width - 1, row * (1 + count)
        top = tl.load(best + last)
        own = tl.load(start + clamp(token.to(tl.int32), 0, vocab - 1)).to(tl.float32)
        mass, above = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
        for first in range(0, vocab, TILE):
            inside = first + lanes < vocab
            some = tl.load(start + first + lanes, mask=inside, other=float("-inf")).to(tl.float32)
            mass += tl.exp(some - top)
            above += tl.where(some >= own, 1.0, 0.0)
        # A banned token ties with the padding too.
        tl.store(ranks + row, tl.minimum(tl.sum(above).to(tl.int32), vocab).to(tl.int64))
        shift = tl.where(normalise != 0, top, 0.0)
        total = tl.where(normalise != 0, tl.log(tl.sum(mass)), 0.0)
        tl.store(ids + out, token)
        tl.store(scores + out, own - shift - total)
        for nth in range(count):
            tl.store(ids + out + 1 + nth, tl.load(best_ids + last - nth).to(token.dtype))
            tl.store(scores + out + 1 + nth, tl.load(best + last - nth) - shift - total)


def report(
    logits: Tensor, tokens: Tensor, best: Tensor, best_ids: Tensor,
    ids: Tensor, scores: Tensor, ranks: Tensor, normalise: bool,
) -> None:  # fmt: skip
    rows, vocab = logits.shape
    launch(
        report_logprobs, min(rows, programs_for(logits.device, ROW_WARPS)),
        logits, logits.stride(0), tokens, best, best_ids, best.shape[1], ids, scores, ranks,
        ids.shape[1] - 1, rows, vocab, int(normalise), row_tile(), warps=ROW_WARPS,
    )  # fmt: skip
