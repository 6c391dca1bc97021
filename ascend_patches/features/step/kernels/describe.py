"""The only kernels that know a runner: each request's options go to its rows of the table.

`marks [requests]` is what only the host knows: 1 if the request wants logprobs, plus twice one
more than the first of its rows among the edited logits. With no `has_marks`, all have `mark`.
"""

import triton
import triton.language as tl

from ascend_patches.device.bounds import clamp
from ascend_patches.features.penalties.kernels.arithmetic import is_neutral
from ascend_patches.features.step.columns import GREEDY_BELOW
from ascend_patches.features.step.kernels.reading import (
    DEPTH,
    DRAFT,
    FIRST,
    FREQUENCY,
    MARGIN,
    NOTHING,
    PRESENCE,
    REPETITION,
    SCORED,
    SECOND,
    SLOT,
    SOURCE,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    WIDTH,
)

_GREEDY_BELOW = tl.constexpr(GREEDY_BELOW)
_SHARED = ["marks", "temperatures", "top_ks", "top_ps", "min_ps", "repetitions", "frequencies"]
_SHARED += ["presences", "requests", "rows", "has_marks", "mark"]


@triton.jit
def _optional(values, index, is_given, default):
    """Where there is no such tensor, another of its type is passed, and its first cell is read."""
    return tl.where(is_given != 0, tl.load(values + tl.where(is_given != 0, index, 0)), default)


@triton.jit
def uniform(key, nth):
    bits = tl.randint(key, tl.cast(nth, tl.int32))
    return (bits.to(tl.int32, bitcast=True) & 0xFFFFFF).to(tl.float32) / 16777216.0


@triton.jit
def _write(about, temperature, top_k, top_p, min_p, mark, source, slot, depth, draft):
    margin = tl.where(min_p > 0, temperature * tl.log(tl.maximum(min_p, 1e-37)), NOTHING)
    tl.store(about + TEMPERATURE, tl.where(temperature < _GREEDY_BELOW, 0.0, temperature))
    tl.store(about + TOP_K, tl.maximum(top_k.to(tl.float32), 1.0))
    tl.store(about + TOP_P, top_p)
    tl.store(about + MARGIN, margin)
    tl.store(about + SCORED, (mark & 1).to(tl.float32))
    tl.store(about + SOURCE, tl.cast(source, tl.float32))
    tl.store(about + SLOT, tl.cast(slot, tl.float32))
    tl.store(about + DEPTH, tl.cast(depth, tl.float32))
    tl.store(about + DRAFT, draft.to(tl.float32))


@triton.jit(do_not_specialize=[*_SHARED, "ends", "drafts", "given", "vocab"])
def describe_v1(
    table, marks, temperatures, top_ks, top_ps, min_ps, repetitions, frequencies, presences,
    ends, drafts, requests, rows, has_marks, mark, given, vocab,
):  # fmt: skip
    """`table` holds random numbers. `given` has a bit for each option, and one for the penalties.

    Among the edited logits, all draft tokens' rows come first, and then each request's last.
    """
    for request in range(tl.program_id(0), requests, tl.num_programs(0)):
        temperature = _optional(temperatures, request, given & 1, 0.0)
        top_k = _optional(top_ks, request, given & 2, vocab)
        top_p = _optional(top_ps, request, given & 4, 1.0)
        min_p = _optional(min_ps, request, given & 8, 0.0)
        neutral = is_neutral(
            _optional(repetitions, request, given & 16, 1.0),
            _optional(frequencies, request, given & 16, 0.0),
            _optional(presences, request, given & 16, 0.0),
        )
        own = _optional(marks, request, has_marks, mark)
        has_drafts = rows - requests
        first = _optional(ends, request - 1, has_drafts * request, request)
        end = _optional(ends, request, has_drafts, request + 1)
        for row in range(clamp(first, request, rows), clamp(end, 0, rows)):
            is_draft = tl.where(row + 1 < end, 1, 0)
            source = tl.where(is_draft != 0, row - request, rows - requests + request)
            _write(
                table + row * WIDTH, temperature, top_k, top_p, min_p, own,
                tl.where((own > 1) | (neutral == 0), source, -1), -1, row - first,
                _optional(drafts, row - request, is_draft, -1),
            )  # fmt: skip


@triton.jit(
    do_not_specialize=[
        *(*_SHARED, "seeds", "slots", "starts", "places", "positions", "inputs", "lengths"),
        *("prefills", "sampled", "rejected", "has_penalties"),
    ]
)
def describe_v2(
    table, marks, temperatures, top_ks, top_ps, min_ps, repetitions, frequencies, presences,
    seeds, slots, starts, places, positions, inputs, lengths, prefills, sampled, rejected,
    requests, rows, has_marks, mark, has_penalties,
):  # fmt: skip
    """A row is at `places[row]` in `positions` and `inputs`. The options go by slot.

    `sampled` and `rejected` get each request's counts, as they are with no draft token.
    """
    for request in range(tl.program_id(0), requests, tl.num_programs(0)):
        slot, own = tl.load(slots + request), _optional(marks, request, has_marks, mark)
        repetition, frequency = tl.load(repetitions + slot), tl.load(frequencies + slot)
        presence, prefill = tl.load(presences + slot), tl.load(prefills + slot)
        is_penalised = (has_penalties != 0) & (is_neutral(repetition, frequency, presence) == 0)
        tl.store(sampled + request, tl.where(tl.load(lengths + request) < prefill, 0, 1))
        tl.store(rejected + request, 0)
        first, end = tl.load(starts + request), tl.minimum(tl.load(starts + request + 1), rows)
        for row in range(first, end):
            about, depth = table + row * WIDTH, row - first
            position = tl.load(positions + tl.load(places + row)).to(tl.int32)
            key = tl.randint(tl.load(seeds + slot), position)
            tl.store(about + FIRST, uniform(key, 0))
            tl.store(about + SECOND, uniform(key, 1))
            tl.store(about + REPETITION, repetition)
            tl.store(about + FREQUENCY, frequency)
            tl.store(about + PRESENCE, presence)
            draft = tl.load(inputs + tl.load(places + tl.minimum(row + 1, end - 1)))
            # Draft tokens that follow a prefill are placeholders.
            is_draft = (row + 1 < end) & (position - depth >= prefill)
            _write(
                about, tl.load(temperatures + slot), tl.load(top_ks + slot), tl.load(top_ps + slot),
                tl.load(min_ps + slot), own, tl.where(own > 1, (own >> 1) - 1 + depth, -1),
                tl.where(is_penalised, slot, -1), depth, tl.where(is_draft, draft, -1),
            )  # fmt: skip
