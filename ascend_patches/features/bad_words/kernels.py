"""Bans bad words for requests whose history lives on the device, in slots."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import triton
import triton.language as tl

from ascend_patches.device.bounds import clamp
from ascend_patches.device.launch import Launcher, programs_for

if TYPE_CHECKING:
    from torch import Tensor

_WORDS_AT_ONCE = 64


@triton.jit(
    do_not_specialize=[
        "logits",
        "stride",
        "slots",
        "inputs",
        "local_positions",
        "rows",
        "slot_count",
    ]
)
def ban_words(
    logits, stride, slots, inputs, local_positions, rows, tables, histories, total_lens,
    slot_count, TABLE_STRIDE: tl.constexpr, HISTORY_STRIDE: tl.constexpr,
    VOCAB: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    """`logits [rows, VOCAB]`; `slots`, `inputs` and `local_positions` are `[rows]`.

    `tables` is laid out as v2_ops.py describes: each level is one contiguous load,
    and the walk back through the history stops once no word can still match.
    """
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        given = tl.load(slots + row).to(tl.int64)
        slot = clamp(given, 0, slot_count - 1)
        position = clamp(tl.load(local_positions + row).to(tl.int32), 0, row)
        table, history = tables + slot * TABLE_STRIDE, histories + slot * HISTORY_STRIDE
        total = clamp(tl.load(total_lens + slot), 0, HISTORY_STRIDE)
        known = total - tl.load(table) + position
        first = clamp(tl.load(table + 1), 0, TABLE_STRIDE)
        second = clamp(tl.load(table + 2), first, TABLE_STRIDE)
        words = tl.where(slot == given, second - first, 0)
        for start in range(0, words, WORDS):
            lanes = start + tl.arange(0, WORDS)
            # A word that fails to match has its banned token set to -1.
            banned = tl.load(table + first + lanes, mask=lanes < words, other=-1).to(tl.float32)
            banned = tl.where(banned < VOCAB, banned, -1.0)
            level = 1
            begin = second
            size = clamp(tl.load(table + 3), begin, TABLE_STRIDE) - begin
            undecided = size > start
            while undecided:
                expected = tl.load(table + begin + lanes, mask=lanes < size, other=-1)
                if level <= position:
                    token = tl.load(inputs + row - level + 1).to(tl.float32)
                else:
                    token = tl.load(history + tl.maximum(total + position - level, 0))
                    token = token.to(tl.float32)
                token = tl.where(level <= known, token, -1.0)
                ids = expected.to(tl.float32)
                banned = tl.where((ids == token) | (ids < 0), banned, -1.0)
                level += 1
                begin += size
                end = tl.load(table + tl.minimum(2 + level, TABLE_STRIDE - 1))
                size = clamp(end, begin, TABLE_STRIDE) - begin
                longer = lanes.to(tl.float32) < size.to(tl.float32)
                undecided = tl.max(tl.where(longer, banned, -1.0)) >= 0
            # Idle lanes repeat a ban, so the scatter needs no mask.
            any_banned = tl.max(banned)
            if any_banned >= 0:
                columns = tl.where(banned >= 0, banned, any_banned).to(tl.int32)
                lowest = tl.full([WORDS], float("-inf"), tl.float32).to(logits.dtype.element_ty)
                tl.store(logits + tl.cast(row, tl.int64) * stride + columns, lowest)


def prepare(
    histories: Tensor, total_lens: Tensor, tables: Tensor, vocab: int
) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
    """Return the launch of a step over these tables."""
    programs = programs_for(tables.device, warps=1)
    constants = (tables.shape[0], tables.stride(0), histories.stride(0), vocab, _WORDS_AT_ONCE)
    launcher = Launcher(ban_words, tables, histories, total_lens, *constants, num_warps=1)

    def step(logits: Tensor, slots: Tensor, inputs: Tensor, depths: Tensor) -> None:
        rows = logits.shape[0]
        launcher(min(rows, programs), logits, logits.stride(0), slots, inputs, depths, rows)

    return step
