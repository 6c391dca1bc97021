"""Penalties for requests whose history and counts live on the device, in slots.

One launch does a step. A request's rows go together, so its list and counts are read once; its
list, or the vocabulary, is cut into parts for as many programs as it takes to fill the device.
The last part also catches the list up with the history.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import triton
import triton.language as tl

from ascend_patches.core import runtime
from ascend_patches.device.bounds import clamp
from ascend_patches.device.launch import Launcher, programs_for
from ascend_patches.features.penalties.kernels.arithmetic import is_neutral, penalise
from ascend_patches.features.penalties.kernels.v2_layout import (
    CURSOR,
    LENGTH,
    LIST,
    SETTLED_CURSOR,
    SETTLED_LENGTH,
    append,
)

if TYPE_CHECKING:
    from torch import Tensor

# A step's new tokens and drafts are few. Within one warp, too, lanes that share an address all
# load before any stores.
_FEW = tl.constexpr(8)
# On a GPU, this many registers leave room for half of a core's warps; the grid fills just those.
_WARPS, _REGISTERS = 4, 64


@triton.jit
def _next_request(local_positions, row, rows):
    """Return the first row, from `row` on, at which a request starts."""
    position = tl.load(local_positions + tl.minimum(row, rows - 1))
    while (row < rows) & (position != 0):
        row += 1
        position = tl.load(local_positions + tl.minimum(row, rows - 1))
    return row


@triton.jit
def _penalise_rows(
    logits, stride, inputs, row_count, tokens, inside, counts, seen, repetition, frequency, presence
):
    """Penalise `tokens` in each of a request's rows. Row `i` has `inputs[1..i]` as drafts."""
    ids = tokens.to(tl.float32)
    for row in range(row_count):
        draft = tl.where(row > 0, tl.load(inputs + row), -1).to(tl.float32)
        counts += tl.where(ids == draft, 1.0, 0.0)
        cells = logits + tl.cast(row, tl.int64) * stride + tokens
        before = tl.load(cells, mask=inside)
        after = penalise(before, counts, seen + counts, repetition, frequency, presence)
        tl.store(cells, after, mask=inside)


@triton.jit
def _first_occurrences(source, start, begin, end, bits, counts, VOCAB: tl.constexpr):
    """Look at `_FEW` tokens from `start`, within the run `source[begin:end]`.

    Return them; which are valid, not in the prompt, and first of their kind in the run; how often
    the run holds each; and their counts.
    """
    positions = start + tl.arange(0, _FEW)
    raw = tl.load(source + positions, mask=positions < end, other=-1)
    valid = (raw >= 0) & (raw < VOCAB)
    tokens = tl.where(valid, raw, 0).to(tl.int32)
    in_prompt = (tl.load(bits + (tokens >> 5)) >> (tokens & 31)) & 1
    totals = tl.load(counts + tokens)
    earlier = tl.zeros([_FEW], tl.int32)
    in_run = tl.zeros([_FEW], tl.int32)
    for position in range(begin, end):
        same = (raw == tl.load(source + position)).to(tl.int32)
        in_run += same
        earlier += same * (positions > position).to(tl.int32)
    return tokens, valid & (in_prompt == 0) & (earlier == 0), in_run, totals


@triton.jit
def _penalise_few(
    logits, stride, inputs, row_count, tokens, chosen, totals, repetition, frequency, presence
):
    """Penalise the chosen lanes. The idle ones repeat a chosen one, so none needs a mask."""
    ids, sums = tokens.to(tl.float32), totals.to(tl.float32)
    repeated = tl.max(tl.where(chosen, ids, -1.0))
    if repeated >= 0:
        counts = tl.where(chosen, sums, tl.max(tl.where(ids == repeated, sums, 0.0)))
        columns = tl.where(chosen, tokens, repeated.to(tl.int32))
        _penalise_rows(
            logits, stride, inputs, row_count, columns, None,
            counts, counts, repetition, frequency, presence,
        )  # fmt: skip


@triton.jit(
    do_not_specialize=[
        "slots",
        "inputs",
        "local_positions",
        "rows",
        "requests",
        "parts",
        "slot_count",
    ]
)
def penalise_slots(
    logits, stride, slots, inputs, local_positions, rows, requests, parts,
    strengths, histories, total_lens, prompt_bits, counts, lists,
    slot_count, HISTORY_STRIDE: tl.constexpr, VOCAB: tl.constexpr, CAPACITY: tl.constexpr,
    GATHER: tl.constexpr, DENSE: tl.constexpr,
):  # fmt: skip
    """`logits [rows, VOCAB]`; `slots`, `inputs` and `local_positions` are `[rows]`.

    `strengths [slots, 3]` holds repetition, frequency and presence. `counts` is the truth, and
    already includes the tokens that the list has yet to catch up with.
    """
    for item in range(tl.program_id(0), requests * parts, tl.num_programs(0)):
        part = item % parts
        # An even share of the rows, moved to where requests start.
        share = tl.cast(item // parts, tl.int64)
        row = _next_request(local_positions, (share * rows // requests).to(tl.int32), rows)
        stop = ((share + 1) * rows // requests).to(tl.int32)
        while row < stop:
            slot = tl.load(slots + row).to(tl.int64)
            end = _next_request(local_positions, row + 1, rows)
            if (slot >= 0) & (slot < slot_count):
                total = clamp(tl.load(total_lens + slot), 0, HISTORY_STRIDE)
                _penalise_request(
                    logits + tl.cast(row, tl.int64) * stride, stride, inputs + row, end - row,
                    strengths + slot * 3, histories + slot * HISTORY_STRIDE, total,
                    prompt_bits + slot * ((VOCAB + 31) // 32), counts + slot * VOCAB,
                    lists + slot * (LIST + CAPACITY), part, parts, VOCAB, CAPACITY, GATHER, DENSE,
                )  # fmt: skip
            row = end


@triton.jit
def _penalise_request(
    logits, stride, inputs, row_count, strengths, history, total, bits, counts, listed,
    part, parts,
    VOCAB: tl.constexpr, CAPACITY: tl.constexpr, GATHER: tl.constexpr, DENSE: tl.constexpr,
):  # fmt: skip
    repetition = tl.load(strengths)
    frequency = tl.load(strengths + 1)
    presence = tl.load(strengths + 2)
    length = clamp(tl.load(listed + LENGTH), 0, CAPACITY + 1)
    cursor = clamp(tl.load(listed + CURSOR), 0, total)
    settled = clamp(tl.load(listed + SETTLED_LENGTH), 0, CAPACITY + 1)
    # The most that the list can come to, by figures that no program of this launch changes.
    sparse = settled + total - clamp(tl.load(listed + SETTLED_CURSOR), 0, total) <= CAPACITY
    is_last = part == parts - 1
    if is_neutral(repetition, frequency, presence) == 0:
        if sparse:
            each = tl.cdiv(tl.cdiv(settled, parts), GATHER) * GATHER
            begin = tl.minimum(part * each, settled)
            stop = tl.where(
                is_last, tl.minimum(length, CAPACITY), tl.minimum(begin + each, settled)
            )
            for start in range(begin, stop, GATHER):
                places = start + tl.arange(0, GATHER)
                tokens = tl.load(listed + LIST + places, mask=places < stop, other=0)
                tokens = clamp(tokens, 0, VOCAB - 1)
                totals = tl.load(counts + tokens, mask=places < stop, other=0).to(tl.float32)
                _penalise_rows(
                    logits, stride, inputs, row_count, tokens, places < stop, totals, 1.0,
                    repetition, frequency, presence,
                )  # fmt: skip
        else:
            masks = 1 << tl.arange(0, 32)
            for tile in range(part, (VOCAB + DENSE - 1) // DENSE, parts):
                ids = tile * DENSE + tl.arange(0, DENSE)
                at = tile * (DENSE // 32) + tl.arange(0, DENSE // 32)
                words = tl.load(bits + at, mask=at < (VOCAB + 31) // 32, other=0)
                prompted = tl.abs((words[:, None] & masks[None, :]).to(tl.float32))
                swept = tl.load(counts + ids, mask=ids < VOCAB, other=0).to(tl.float32)
                _penalise_rows(
                    logits, stride, inputs, row_count, ids, ids < VOCAB, swept,
                    tl.reshape(prompted, [DENSE]), repetition, frequency, presence,
                )  # fmt: skip
        if is_last & (length <= CAPACITY):
            for start in range(cursor, total, _FEW):
                new, first, in_run, sums = _first_occurrences(
                    history, start, cursor, total, bits, counts, VOCAB
                )
                fresh = first & (sums == in_run)
                added = tl.sum(tl.where(fresh, 1.0, 0.0)).to(tl.int32)
                append(listed, length, tl.where(fresh, new.to(tl.float32), -1.0), added, CAPACITY)
                length += added
                if sparse:
                    _penalise_few(
                        logits, stride, inputs, row_count, new, fresh, sums,
                        repetition, frequency, presence,
                    )  # fmt: skip
            # On a GPU, a slower warp may not have read the old length yet.
            tl.debug_barrier()
            tl.store(listed + LENGTH, length)
            tl.store(listed + CURSOR, total)
        # Drafts that the request has never seen go to the first part, to even out the work.
        if sparse & (part == 0):
            for start in range(1, row_count, _FEW):
                drafts, unique, _, known = _first_occurrences(
                    inputs, start, 1, row_count, bits, counts, VOCAB
                )
                _penalise_few(
                    logits, stride, inputs, row_count, drafts, unique & (known == 0), known,
                    repetition, frequency, presence,
                )  # fmt: skip


def prepare(
    histories: Tensor,
    total_lens: Tensor,
    strengths: Tensor,
    prompt_bits: Tensor,
    counts: Tensor,
    lists: Tensor,
) -> Callable[[Tensor, Tensor, Tensor, Tensor, int], None]:
    """Return the launch of a step over these tables."""
    tiling, vocab = runtime.profile.tiling, counts.shape[1]
    programs, tiles = programs_for(counts.device, _WARPS * 2), -(-vocab // tiling.dense)
    launcher = Launcher(
        penalise_slots, strengths, histories, total_lens, prompt_bits, counts, lists,
        counts.shape[0], histories.stride(0), vocab, lists.shape[1] - LIST.value,
        tiling.gather, tiling.dense, num_warps=_WARPS, maxnreg=_REGISTERS,
    )  # fmt: skip

    def step(logits: Tensor, slots: Tensor, inputs: Tensor, depths: Tensor, requests: int) -> None:
        parts = min(programs // requests or 1, tiles)
        launcher(
            min(requests * parts, programs),
            logits, logits.stride(0), slots, inputs, depths, logits.shape[0], requests, parts,
        )  # fmt: skip

    return step
