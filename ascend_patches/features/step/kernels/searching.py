"""Questions about one row, which its blocks' maxima let us answer from few of its blocks.

Of equal tokens, the higher id is the better one. A token's weight is `exp((logit - top) * scale)`,
so a `scale` of 0 counts tokens.
"""

import triton
import triton.language as tl

from ascend_patches.features.step.kernels.reading import HIGHEST, NOTHING, block_at, ids_of, read

# The most candidates that are listed. A larger top-k, or more ties, goes to `threshold`.
LANES = tl.constexpr(128)
# Each turn of `threshold` at least halves a range of fp32 numbers. Real logits need about ten.
_HALVINGS = tl.constexpr(256)


@triton.jit
def place_of(weights, goal):
    """The lane at which the running sum passes `goal`, by bisection. It never has weight 0."""
    places, place = tl.arange(0, weights.shape[0]).to(tl.float32), 0.0
    step = weights.shape[0] // 2
    while step > 0:
        further = place + tl.cast(step, tl.float32)
        place = tl.where(tl.sum(tl.where(places < further, weights, 0.0)) <= goal, further, place)
        step = step // 2
    return tl.max(tl.where((places <= place) & (weights > 0), places, 0.0))


@triton.jit
def take(
    raw, wide, counts, bits, about, edits, left, best, under,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Return the highest id `under` that has the value `best`, and the maxima `left` without it."""
    blocks = tl.arange(0, left.shape[0]).to(tl.float32)
    place = tl.max(tl.where(left == best, blocks, 0.0))
    block = block_at(place, VOCAB, BLOCK)
    values = read(raw, wide, counts, bits, about, edits, block, VOCAB, BLOCK)
    ids = ids_of(block, BLOCK)
    token = tl.max(tl.where((values == best) & (ids < under), ids, 0.0))
    rest = tl.max(tl.where((values < best) | ((values == best) & (ids < token)), values, NOTHING))
    return token, tl.where(blocks == place, rest, left)


@triton.jit
def candidates(
    raw, wide, counts, bits, about, edits, left, top, scale, floor, top_k, top_p,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """List the best `top_k` tokens from `floor` up, and those that tie with the last.

    Return their values; their ids; the mass before each, which is HIGHEST for those that top-p
    drops; and the mass that it keeps, which is 0 if they do not fit.
    """
    places = tl.arange(0, LANES).to(tl.float32)
    values, ids = tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.float32)
    before = tl.full([LANES], HIGHEST, tl.float32)
    # Triton does not carry `last` through the loop if it starts as the same value as `best`.
    best, last, token, total, found = top, NOTHING * 1.0, 0.0, 0.0, 0.0
    wants_more = best >= floor
    while wants_more & (tl.maximum(top_k, found + 1) <= LANES):
        under = tl.where(best == last, token, VOCAB * 1.0)
        token, left = take(raw, wide, counts, bits, about, edits, left, best, under, VOCAB, BLOCK)
        here = places == found
        values, ids = tl.where(here, best, values), tl.where(here, token, ids)
        before = tl.where(here, total, before)
        total += tl.exp((best - top) * scale)
        last, found = best, found + 1
        best = tl.max(left)
        wants_more = (best >= floor) & ((found < top_k) | (best == last))
    is_kept = before < tl.maximum(top_p * total, 1e-30)
    mass = tl.minimum(tl.min(tl.where(is_kept, HIGHEST, before)), total)
    return values, ids, tl.where(is_kept, before, HIGHEST), tl.where(wants_more, 0.0, mass)


@triton.jit
def weights_from(values, ids, top, scale, least, least_id):
    is_inside = (values > least) | ((values == least) & (ids >= least_id))
    return tl.where(is_inside, tl.exp((values - top) * scale), 0.0)


@triton.jit
def masses_from(
    raw, wide, counts, bits, about, edits, maxima, top, scale, least, least_id,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """For each block, the mass of the token `least_id` with the value `least`, and its betters."""
    blocks = tl.arange(0, maxima.shape[0]).to(tl.float32)
    masses, wanted = tl.zeros_like(maxima), tl.where(maxima >= least, blocks, -1.0)
    place = tl.max(wanted)
    while place >= 0:
        block = block_at(place, VOCAB, BLOCK)
        values = read(raw, wide, counts, bits, about, edits, block, VOCAB, BLOCK)
        mass = tl.sum(weights_from(values, ids_of(block, BLOCK), top, scale, least, least_id))
        masses = tl.where(blocks == place, mass, masses)
        place = tl.max(tl.where(wanted < place, wanted, -1.0))
    return masses


@triton.jit
def split(
    raw, wide, counts, bits, about, edits, maxima, top, scale, middle,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Return the mass from `middle` up, the least value in it, and the best value under it."""
    blocks = tl.arange(0, maxima.shape[0]).to(tl.float32)
    first = block_at(tl.min(tl.where(maxima >= middle, blocks, VOCAB * 1.0)), VOCAB, BLOCK)
    last = block_at(tl.max(tl.where(maxima >= middle, blocks, 0.0)), VOCAB, BLOCK)
    masses = tl.zeros([BLOCK], tl.float32)
    over, under = tl.full([BLOCK], HIGHEST, tl.float32), tl.full([BLOCK], NOTHING, tl.float32)
    for block in range(first, last + 1):
        values = read(raw, wide, counts, bits, about, edits, block, VOCAB, BLOCK)
        masses += tl.where(values >= middle, tl.exp((values - top) * scale), 0.0)
        over = tl.minimum(over, tl.where(values >= middle, values, HIGHEST))
        under = tl.maximum(under, tl.where(values >= middle, NOTHING, values))
    unvisited = tl.max(tl.where(maxima >= middle, NOTHING, maxima))
    return tl.sum(masses), tl.min(over), tl.maximum(tl.max(under), unvisited)


@triton.jit
def threshold(
    raw, wide, counts, bits, about, edits, maxima, top, scale, floor, least, share,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The best value at which the mass reaches `least`, and that `share` of all from `floor` up.

    Also return how much of that goal is left for the tokens that have this value.
    """
    low, high, middle, goal, above, turns = floor, HIGHEST * 2.0, floor, 0.0, 0.0, 0
    while (low < high) & (turns < _HALVINGS):
        mass, over, under = split(
            raw, wide, counts, bits, about, edits, maxima, top, scale, middle, VOCAB, BLOCK
        )
        goal = tl.where(turns == 0, tl.minimum(tl.maximum(least, share * mass), mass), goal)
        low = tl.where(mass >= goal, over, low)
        high = tl.where(mass >= goal, tl.minimum(high, top), under)
        above, turns = tl.where(mass >= goal, above, mass), turns + 1
        middle = tl.where((low + high) / 2 > low, (low + high) / 2, high)
    return low, goal - above
