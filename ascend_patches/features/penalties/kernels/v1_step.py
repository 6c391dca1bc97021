"""Penalties for requests whose distinct tokens and counts the host has listed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import triton
import triton.language as tl

from ascend_patches.core import runtime
from ascend_patches.device.launch import launch, programs_for
from ascend_patches.features.penalties.kernels.arithmetic import is_neutral, penalise

if TYPE_CHECKING:
    from torch import Tensor


@triton.jit(
    do_not_specialize=[
        *("logits", "stride", "room", "plan", "plan_width", "rows", "parts"),
        *("repetitions", "frequencies", "presences"),
    ]
)
def penalise_lists(
    logits, stride, table, room, plan, plan_width, rows, parts, repetitions, frequencies, presences,
    GATHER: tl.constexpr,
):  # fmt: skip
    """`plan [rows, plan_width]` gives a row's request, slot and list's length, then its drafts.

    `table [slots, 2, room]` holds tokens, then counts; a count of -1 marks a token that only a
    draft brings.
    """
    for item in range(tl.program_id(0), rows * parts, tl.num_programs(0)):
        row = tl.cast(item // parts, tl.int64)
        entry = plan + row * plan_width
        request, length = tl.load(entry), tl.load(entry + 2)
        listed = table + tl.load(entry + 1).to(tl.int64) * 2 * room
        repetition = tl.load(repetitions + request).to(tl.float32)
        frequency = tl.load(frequencies + request).to(tl.float32)
        presence = tl.load(presences + request).to(tl.float32)
        if is_neutral(repetition, frequency, presence) == 0:
            for start in range(item % parts * GATHER, length, parts * GATHER):
                places = start + tl.arange(0, GATHER)
                inside = places < length
                tokens = tl.load(listed + places, mask=inside, other=0)
                stored = tl.load(listed + room + places, mask=inside, other=0).to(tl.float32)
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
        logits, logits.stride(0), table, table.shape[2], plan, plan.shape[0] // rows, rows, parts,
        *strengths, gather,
    )  # fmt: skip
