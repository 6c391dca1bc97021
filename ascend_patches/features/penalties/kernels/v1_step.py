"""Penalties for requests whose distinct tokens and counts the host has listed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import triton
import triton.language as tl

from ascend_patches.core import runtime
from ascend_patches.device.bounds import clamp
from ascend_patches.device.launch import launch, programs_for
from ascend_patches.features.penalties.kernels.arithmetic import is_neutral, penalise

if TYPE_CHECKING:
    from torch import Tensor


@triton.jit(
    do_not_specialize=[
        *("logits", "stride", "vocab", "size", "plan", "plan_width", "rows", "parts"),
        *("requests", "repetitions", "frequencies", "presences"),
    ]
)
def penalise_lists(
    logits, stride, vocab, table, size, plan, plan_width, rows, parts,
    requests, repetitions, frequencies, presences, GATHER: tl.constexpr,
):  # fmt: skip
    """`plan [rows, plan_width]` gives a row's request, its list's start and length, its drafts.

    `table [2, size]` holds tokens, then counts; a count of -1 marks a token that only a draft
    brings.
    """
    for item in range(tl.program_id(0), rows * parts, tl.num_programs(0)):
        row = tl.cast(item // parts, tl.int64)
        entry = plan + row * plan_width
        if tl.load(entry + 2) > 0:
            request = clamp(tl.load(entry), 0, requests - 1)
            first = clamp(tl.load(entry + 1), 0, size)
            listed, length = table + first, clamp(tl.load(entry + 2), 0, size - first)
            repetition = tl.load(repetitions + request).to(tl.float32)
            frequency = tl.load(frequencies + request).to(tl.float32)
            presence = tl.load(presences + request).to(tl.float32)
            if is_neutral(repetition, frequency, presence) == 0:
                for start in range(item % parts * GATHER, length, parts * GATHER):
                    places = start + tl.arange(0, GATHER)
                    inside = places < length
                    tokens = clamp(tl.load(listed + places, mask=inside, other=0), 0, vocab - 1)
                    stored = tl.load(listed + size + places, mask=inside, other=0).to(tl.float32)
                    counts, ids = tl.maximum(stored, 0.0), tokens.to(tl.float32)
                    for index in range(3, plan_width):
                        counts += tl.where(ids == tl.load(entry + index).to(tl.float32), 1.0, 0.0)
                    cells = logits + row * stride + tokens
                    before, seen = tl.load(cells, mask=inside), stored + 1 + counts
                    after = penalise(before, counts, seen, repetition, frequency, presence)
                    tl.store(cells, after, mask=inside)


def apply(
    logits: Tensor, table: Tensor, plan: Tensor, longest: int, strengths: Sequence[Tensor]
) -> None:
    rows, programs = logits.shape[0], programs_for(logits.device)
    gather = runtime.profile.tiling.gather
    parts = min(max(programs // rows, 1), -(-longest // gather))
    launch(
        penalise_lists, min(rows * parts, programs),
        logits, logits.stride(0), logits.shape[1], table, table.shape[1],
        plan, plan.shape[0] // rows, rows, parts, strengths[0].shape[0], *strengths, gather,
    )  # fmt: skip
