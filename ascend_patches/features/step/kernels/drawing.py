"""From a row's figures to its token, or to its filtered logits. One program takes a whole row."""

import triton
import triton.language as tl

from ascend_patches.device.bounds import clamp
from ascend_patches.features.step.kernels.describe import uniform
from ascend_patches.features.step.kernels.reading import (
    BEST,
    DRAFT,
    FIRST,
    HIGHEST,
    LOWEST,
    MARGIN,
    MASSES,
    MAXIMA,
    SCORED,
    SECOND,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    WIDTH,
    block_at,
    figures,
    ids_of,
    open_row,
    read,
)
from ascend_patches.features.step.kernels.searching import (
    LANES,
    candidates,
    masses_from,
    place_of,
    threshold,
    weights_from,
)

# Each try leaves about half of the mass, so even a flat row is down to one token after a dozen.
_TRIES = tl.constexpr(64)
_VARYING = ["sources", "slots", "rows"]


@triton.jit
def _by_tries(
    raw, wide, said, bits, about, edits, maxima, scanned, top, scale, least, top_p, first, second,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Draw a block by its mass, and a token in it. Outside the nucleus, draw among its betters.

    `scanned` holds the masses of a row in which no token is under `least`.
    """
    key = ((first * 16777216).to(tl.int64) << 24) + (second * 16777216).to(tl.int64)
    nucleus, token, least_id, tries = 0.0, 0.0, 0.0, 0
    while tries < _TRIES:
        is_whole = least <= LOWEST
        masses = masses_from(
            raw, wide, said, bits, about, edits, maxima, top, scale,
            tl.where(is_whole, HIGHEST * 2.0, least), least_id, VOCAB, BLOCK,
        )  # fmt: skip
        masses += scanned * tl.where(is_whole, 1.0, 0.0)
        mass = tl.sum(masses)
        nucleus = tl.where(tries == 0, tl.maximum(top_p * mass, 1e-30), nucleus)
        if mass >= nucleus:
            if tries > 0:
                first, second = uniform(key, tries), uniform(key, tries + _TRIES)
            block = block_at(place_of(masses, first * mass), VOCAB, BLOCK)
            values = read(raw, wide, said, bits, about, edits, block, VOCAB, BLOCK)
            ids = ids_of(block, BLOCK)
            weights = weights_from(values, ids, top, scale, least, least_id)
            token = place_of(weights, second * tl.sum(weights)) + tl.cast(block * BLOCK, tl.float32)
            least, least_id = tl.sum(tl.where(ids == token, values, 0.0)), token + 1
        tries = tl.where((mass >= nucleus) & (top_p < 1), tries + 1, _TRIES)
    return token


@triton.jit(do_not_specialize=_VARYING)
def draw(
    logits, stride, edited, sources, counts, prompted, slots, table, stats, rows, tokens,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Fill `tokens [rows]`. A row that has no token gets 0."""
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        raw, wide, said, bits, about, edits = open_row(
            logits, stride, edited, sources, counts, prompted, slots, table, row, VOCAB
        )
        maxima = figures(stats, row, MAXIMA, VOCAB, BLOCK, BLOCKS)
        top, temperature = tl.max(maxima), tl.load(about + TEMPERATURE)
        # A greedy row draws among its best tokens, with random numbers of 0: the lowest id.
        scale = 1 / tl.where(temperature > 0, temperature, 1.0)
        top_k = tl.where(temperature > 0, tl.load(about + TOP_K), VOCAB * 1.0)
        top_p = tl.where(temperature > 0, tl.load(about + TOP_P), 1.0)
        first, second = tl.load(about + FIRST), tl.load(about + SECOND)
        first, second = (
            tl.where(temperature > 0, first, 0.0),
            tl.where(temperature > 0, second, 0.0),
        )
        floor = tl.maximum(top + tl.where(temperature > 0, tl.load(about + MARGIN), 0.0), LOWEST)
        _, ids, before, mass = candidates(
            raw, wide, said, bits, about, edits, maxima, top, scale, floor, top_k, top_p,
            VOCAB, BLOCK,
        )  # fmt: skip
        places = tl.arange(0, LANES).to(tl.float32)
        place = tl.max(tl.where(before <= first * mass, places, 0.0))
        token = tl.sum(tl.where(places == place, ids, 0.0))
        if (mass == 0) & (top > LOWEST):
            if top_k < VOCAB:
                floor, _rest = threshold(
                    raw, wide, said, bits, about, edits, maxima, top, 0.0, floor, top_k, 0.0,
                    VOCAB, BLOCK,
                )  # fmt: skip
            masses = figures(stats, row, MASSES, VOCAB, BLOCK, BLOCKS)
            is_known = tl.where(floor > LOWEST, 0.0, masses) > 0
            token = _by_tries(
                raw, wide, said, bits, about, edits, maxima,
                tl.where(is_known, masses * tl.exp((maxima - top) * scale), 0.0),
                top, scale, floor, top_p, first, second, VOCAB, BLOCK,
            )  # fmt: skip
        tl.store(about + BEST, top)
        tl.store(tokens + row, clamp(token.to(tl.int32), 0, VOCAB - 1).to(tokens.dtype.element_ty))


@triton.jit
def _cut(
    raw, wide, said, bits, about, edits, maxima, top, scale,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The least value that the filters keep, and how many of the tokens that have it."""
    top_k, top_p = tl.load(about + TOP_K), tl.load(about + TOP_P)
    least, ties = tl.maximum(top + tl.load(about + MARGIN), LOWEST), VOCAB * 1.0
    values, _, before, mass = candidates(
        raw, wide, said, bits, about, edits, maxima, top, scale, least, top_k, top_p, VOCAB, BLOCK
    )
    if mass > 0:
        least = tl.min(tl.where(before < HIGHEST, values, HIGHEST))
        ties = tl.sum(tl.where((before < HIGHEST) & (values == least), 1.0, 0.0))
    else:
        # First top-k, by count, and then top-p, by mass.
        for turn in range(tl.where(top_k < VOCAB, 0, 1), tl.where(top_p < 1, 2, 1)):
            least, rest = threshold(
                raw, wide, said, bits, about, edits, maxima, top, scale * turn, least,
                tl.where(turn == 0, top_k, 1e-30), top_p * turn, VOCAB, BLOCK,
            )  # fmt: skip
            weight = tl.maximum(tl.exp((least - top) * scale), 1e-30)
            ties = tl.where(turn == 0, ties, tl.ceil(rest / weight))
    return least, tl.maximum(ties, 1.0)


@triton.jit(do_not_specialize=[*_VARYING, "chosen", "count", "has_chosen"])
def keep(
    logits, stride, edited, sources, counts, prompted, slots, table, stats, rows,
    chosen, count, has_chosen, out,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Fill `out [count, VOCAB]` with scaled logits, and -inf for the tokens that are dropped.

    They are the `chosen` rows'. Without those, each row that is scored fills its own.
    """
    for nth in range(tl.program_id(0), count, tl.num_programs(0)):
        row = tl.where(has_chosen != 0, tl.load(chosen + nth * has_chosen), nth)
        row = clamp(row, 0, rows - 1)
        raw, wide, said, bits, about, edits = open_row(
            logits, stride, edited, sources, counts, prompted, slots, table, row, VOCAB
        )
        if (has_chosen != 0) | (tl.load(about + SCORED) > 0):
            maxima = figures(stats, row, MAXIMA, VOCAB, BLOCK, BLOCKS)
            top, temperature = tl.max(maxima), tl.load(about + TEMPERATURE)
            least, ties = LOWEST * 1.0, VOCAB * 1.0
            if (temperature > 0) & (top > LOWEST):
                least, ties = _cut(
                    raw, wide, said, bits, about, edits, maxima, top, 1 / temperature, VOCAB, BLOCK
                )
            for step in range((VOCAB + BLOCK - 1) // BLOCK):
                block = (VOCAB - 1) // BLOCK - step
                ids = block * BLOCK + tl.arange(0, BLOCK)
                cells = out + tl.cast(nth, tl.int64) * VOCAB + ids
                if tl.load(stats + (row * 4 + MAXIMA) * BLOCKS + block) >= least:
                    values = read(raw, wide, said, bits, about, edits, block, VOCAB, BLOCK)
                    tied = tl.where(values == least, 1.0, 0.0)
                    here, lane = tl.sum(tied), tl.where(ties > 0, 0.0, BLOCK * 1.0)
                    if (ties > 0) & (here > ties):
                        lane = place_of(tied, here - ties + 0.5)
                    is_kept = (values > least) | ((tied > 0) & (ids_of(0, BLOCK) >= lane))
                    divisor = tl.where(temperature > 0, temperature, 1.0)
                    scaled = tl.where(is_kept, values / divisor, float("-inf"))
                    tl.store(cells, scaled, mask=ids < VOCAB)
                    ties -= here
                else:
                    tl.store(cells, float("-inf"), mask=ids < VOCAB)


@triton.jit(
    do_not_specialize=["ends", "sampled", "rejected", "requests", "rows", "places", "has_counts"]
)
def accept(tokens, table, ends, out, sampled, rejected, requests, rows, places, has_counts):
    """`tokens [rows]` to `out [requests, places]`, up to the first that is not its draft token."""
    for request in range(tl.program_id(0), requests, tl.num_programs(0)):
        first = tl.where(request > 0, tl.load(ends + tl.maximum(request - 1, 0)), 0)
        end = tl.load(ends + request)
        goes_on, said = 1, 0
        for place in range(places):
            row = clamp(first + place, 0, rows - 1)
            token = tl.where(goes_on != 0, tl.load(tokens + row), -1)
            tl.store(out + request * places + place, token)
            said += tl.where(token >= 0, 1, 0)
            is_draft = token.to(tl.float32) == tl.load(table + row * WIDTH + DRAFT)
            goes_on = tl.where(is_draft & (token >= 0), 1, 0)
        if has_counts != 0:
            is_sampled = tl.load(sampled + request)
            tl.store(sampled + request, said * is_sampled)
            tl.store(rejected + request, (end - first - said) * is_sampled)
