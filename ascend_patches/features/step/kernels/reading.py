"""How every kernel reads a row: in blocks, in fp32, with its edits.

A row is six values, which `open_row` gives. Triton 3.2 cannot pass them on as one.
"""

import triton
import triton.language as tl

from ascend_patches.device.bounds import clamp
from ascend_patches.features.penalties.kernels.arithmetic import penalise
from ascend_patches.features.step import columns

FIRST, SECOND = tl.constexpr(columns.FIRST), tl.constexpr(columns.SECOND)
TEMPERATURE, MARGIN = tl.constexpr(columns.TEMPERATURE), tl.constexpr(columns.MARGIN)
TOP_K, TOP_P = tl.constexpr(columns.TOP_K), tl.constexpr(columns.TOP_P)
SOURCE, SCORED = tl.constexpr(columns.SOURCE), tl.constexpr(columns.SCORED)
SLOT, REPETITION = tl.constexpr(columns.SLOT), tl.constexpr(columns.REPETITION)
FREQUENCY, PRESENCE = tl.constexpr(columns.FREQUENCY), tl.constexpr(columns.PRESENCE)
DEPTH, DRAFT = tl.constexpr(columns.DEPTH), tl.constexpr(columns.DRAFT)
BEST, WIDTH = tl.constexpr(columns.BEST), tl.constexpr(columns.WIDTH)

# NaN and -inf are read as BANNED, so that no sum or difference of logits is ever NaN.
BANNED, LOWEST, HIGHEST = tl.constexpr(-1e30), tl.constexpr(-9e29), tl.constexpr(1e30)
NOTHING = tl.constexpr(-2e30)  # a block that does not exist, or has no token left
# `stats [rows, 4, BLOCKS]`. A mass is relative to its own block's maximum, so that the figures of
# two shards of a vocabulary could stand side by side.
# Those of the unedited logits, for logprobs, come RAW places later.
MAXIMA, MASSES, RAW = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def open_row(
    logits, stride, edited, sources, counts, prompted, slots, table, row, VOCAB: tl.constexpr
):
    """The last value is 1 for edited logits, plus 2 for penalties, plus 4 for each draft token."""
    about = table + row * WIDTH
    source, slot = tl.load(about + SOURCE).to(tl.int32), tl.load(about + SLOT).to(tl.int32)
    depth = clamp(tl.load(about + DEPTH).to(tl.int32), 0, row)
    edits = tl.where((source >= 0) & (source < sources), 1, 0) + 4 * depth
    edits += tl.where((slot >= 0) & (slot < slots), 2, 0)
    return (
        logits + tl.cast(row, tl.int64) * stride,
        edited + source.to(tl.int64) * VOCAB,
        counts + slot.to(tl.int64) * VOCAB,
        prompted + slot.to(tl.int64) * ((VOCAB + 31) // 32),
        about,
        edits,
    )


@triton.jit
def is_drawn_raw(about, VOCAB: tl.constexpr):
    """A rollout's row is drawn from its raw logits, so the same figures give its logprobs."""
    is_plain = (tl.load(about + TEMPERATURE) == 1.0) & (tl.load(about + TOP_K) >= VOCAB)
    return is_plain & ((tl.load(about + SOURCE) < 0) & (tl.load(about + SLOT) < 0))


@triton.jit
def ids_of(block, BLOCK: tl.constexpr):
    return tl.arange(0, BLOCK).to(tl.float32) + tl.cast(block * BLOCK, tl.float32)


@triton.jit
def finite(values):
    return tl.where(values > LOWEST, tl.minimum(values, HIGHEST), BANNED)


@triton.jit
def _single_bits():
    """`1 << tl.arange(0, 32)`, which Ascend would shift one lane at a time."""
    masks = tl.full([32], 1, tl.int32)
    for digit in tl.static_range(5):
        masks *= 1 + (tl.arange(0, 32) >> digit & 1) * ((1 << (1 << digit)) - 1)
    return masks


@triton.jit
def _cut(values, PARTS: tl.constexpr):
    """Ascend's compiler can do this only to what has not come out of a branch."""
    if PARTS > 1:
        values = tl.reshape(values, (PARTS, values.shape[0] // PARTS))
    return values


@triton.jit
def read(
    raw, wide, counts, bits, about, edits, block, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
    PARTS: tl.constexpr = 1,
):  # fmt: skip
    """The logits of one block. With several `PARTS`, each has a row of the result."""
    ids = block * BLOCK + tl.arange(0, BLOCK)
    if edits & 1 != 0:
        values = _cut(tl.load(wide + ids, mask=ids < VOCAB, other=float("-inf")), PARTS)
    else:
        narrow = tl.load(raw + ids, mask=ids < VOCAB, other=float("-inf"))
        values = _cut(narrow.to(tl.float32), PARTS)
    if edits & 2 != 0:
        said = _cut(tl.load(counts + ids, mask=ids < VOCAB, other=0).to(tl.float32), PARTS)
        for back in range(1, (edits >> 2) + 1):
            draft = tl.load(about - back * WIDTH + DRAFT)
            said += tl.where(_cut(ids_of(block, BLOCK), PARTS) == draft, 1.0, 0.0)
        prompted, repetition = tl.zeros_like(said), tl.load(about + REPETITION)
        if repetition != 1.0:
            at = block * (BLOCK // 32) + tl.arange(0, BLOCK // 32)
            words = tl.load(bits + at, mask=at < (VOCAB + 31) // 32, other=0)
            masked = words[:, None] & _single_bits()[None, :]
            prompted = tl.reshape(tl.abs(masked.to(tl.float32)), said.shape)
        frequency, presence = tl.load(about + FREQUENCY), tl.load(about + PRESENCE)
        values = penalise(values, said, said + prompted, repetition, frequency, presence)
    return finite(values)


@triton.jit
def figures(stats, row, part, VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    """One figure for each block, and NOTHING past the last."""
    blocks = tl.arange(0, BLOCKS)
    cells = stats + (row * 4 + part) * BLOCKS + blocks
    return tl.load(cells, mask=blocks < (VOCAB + BLOCK - 1) // BLOCK, other=NOTHING)


@triton.jit
def block_at(place, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    return clamp(place.to(tl.int32), 0, (VOCAB - 1) // BLOCK)
