"""The kernels that go over every block. Each relies only on loads and stores of whole blocks."""

import triton
import triton.language as tl

from ascend_patches.features.step.kernels.reading import (
    MASSES,
    MAXIMA,
    RAW,
    SCORED,
    SOURCE,
    TEMPERATURE,
    TOP_K,
    WIDTH,
    is_drawn_raw,
    open_row,
    read,
)


@triton.jit(do_not_specialize=["rows"])
def widen(logits, stride, edited, table, rows, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """Copy to `edited [rows, VOCAB]` the rows that have a place there. The rest stays unwritten."""
    tiles = (VOCAB + TILE - 1) // TILE
    for item in range(tl.program_id(0), rows * tiles, tl.num_programs(0)):
        row, ids = item // tiles, item % tiles * TILE + tl.arange(0, TILE)
        source = tl.load(table + row * WIDTH + SOURCE).to(tl.int32)
        if (source >= 0) & (source < rows):
            values = tl.load(logits + tl.cast(row, tl.int64) * stride + ids, mask=ids < VOCAB)
            cells = edited + source.to(tl.int64) * VOCAB + ids
            tl.store(cells, values.to(tl.float32), mask=ids < VOCAB)


@triton.jit
def _note(values, cells, has_mass, temperature, BLOCKS: tl.constexpr):
    best = tl.max(values, 1)
    tl.store(cells + MAXIMA * BLOCKS, best)
    if has_mass:
        mass = tl.sum(tl.exp((values - best[:, None]) * (1 / temperature)), 1)
        tl.store(cells + MASSES * BLOCKS, mass)


@triton.jit(do_not_specialize=["sources", "slots", "rows", "each", "draws", "scores"])
def scan(
    logits, stride, edited, sources, counts, prompted, slots, table, stats, rows, each, draws,
    scores, VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, TILE: tl.constexpr,
    HAS_EDITS: tl.constexpr,
):  # fmt: skip
    """`logits [rows, VOCAB]` to `stats`: the figures that `draws` need, and those of `scores`.

    A program takes `each` tiles of a row at a time. With no edits, a core has room for more.
    """
    tiles = (VOCAB + TILE - 1) // TILE
    parts = tl.cdiv(tiles, each)
    for item in range(tl.program_id(0), rows * parts, tl.num_programs(0)):
        row, first = item // parts, item % parts * each
        raw, wide, said, bits, about, edits = open_row(
            logits, stride, edited, sources, counts, prompted, slots, table, row, VOCAB
        )
        temperature = tl.load(about + TEMPERATURE)
        has_mass = (temperature > 0) & (tl.load(about + TOP_K) >= VOCAB)
        is_scored = (scores != 0) & (tl.load(about + SCORED) > 0)
        is_scored &= (draws == 0) | (is_drawn_raw(about, VOCAB) == 0)
        for tile in range(first, tl.minimum(first + each, tiles)):
            cells = stats + row * 4 * BLOCKS + tile * (TILE // BLOCK) + tl.arange(0, TILE // BLOCK)
            if draws != 0:
                if HAS_EDITS:
                    values = read(
                        raw, wide, said, bits, about, edits, tile, VOCAB, TILE, TILE // BLOCK
                    )
                else:
                    values = read(raw, wide, said, bits, about, 0, tile, VOCAB, TILE, TILE // BLOCK)
                _note(values, cells, has_mass, temperature, BLOCKS)
            if is_scored:
                unedited = read(raw, wide, said, bits, about, 0, tile, VOCAB, TILE, TILE // BLOCK)
                _note(unedited, cells + RAW * BLOCKS, is_scored, 1.0, BLOCKS)
