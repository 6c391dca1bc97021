"""Finds each row's best tokens, and draws one of them. Ids are fp32, which Ascend can order."""

from __future__ import annotations

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from ascend_patches.core import runtime
from ascend_patches.device.launch import launch, programs_for
from ascend_patches.features.step import columns

if TYPE_CHECKING:
    from torch import Tensor

SCALE, TOP_K = tl.constexpr(columns.SCALE), tl.constexpr(columns.TOP_K)
TOP_P, MARGIN = tl.constexpr(columns.TOP_P), tl.constexpr(columns.MARGIN)
# Stands for NaN and -inf, so that -inf can mark what is no token, or is already taken.
BANNED = tl.constexpr(-3.4028234663852886e38)
BLOCK, TILE, LANES = 128, 4096, columns.KERNEL_WIDTH
# Where one program reads a whole row, a GPU takes many warps and a wider tile.
ROW_WARPS = 16


@triton.jit
def load_keys(cells, inside):
    values = tl.load(cells, mask=inside, other=float("-inf")).to(tl.float32)
    return tl.where(values > BANNED, values, BANNED)


@triton.jit
def logit_of(key):
    return tl.where(key > BANNED, key, float("-inf"))


@triton.jit(do_not_specialize=["rows"])
def find_maxima(logits, stride, maxima, rows, vocab, TILE: tl.constexpr, BLOCK: tl.constexpr):
    """`logits [rows, vocab]` to the best key of each block, for whole tiles of blocks."""
    tiles = tl.cdiv(vocab, TILE)
    for item in range(tl.program_id(0), rows * tiles, tl.num_programs(0)):
        ids = item % tiles * TILE + tl.arange(0, TILE)
        keys = load_keys(logits + tl.cast(item // tiles, tl.int64) * stride + ids, ids < vocab)
        best = tl.max(tl.reshape(keys, (TILE // BLOCK, BLOCK)), 1)
        tl.store(maxima + item * (TILE // BLOCK) + tl.arange(0, TILE // BLOCK), best)


@triton.jit(do_not_specialize=["table_stride", "rows", "width"])
def select_best(
    logits, stride, maxima, maxima_stride, table, table_stride, scaled, ids, rows, vocab, width,
    BLOCKS: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Fill `scaled` and `ids [rows, width]` from the right, one token at a time.

    Each turn loads the one block that holds the next best token, so nothing is gathered.
    """
    blocks, lanes, places = tl.arange(0, BLOCKS), tl.arange(0, BLOCK), tl.arange(0, LANES)
    block_ids, lane_ids = blocks.to(tl.float32), lanes.to(tl.float32)
    place_ids = places.to(tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        start, options = logits + tl.cast(row, tl.int64) * stride, table + row * table_stride
        known = blocks < tl.cdiv(vocab, BLOCK)
        left = tl.load(maxima + row * maxima_stride + blocks, mask=known, other=float("-inf"))
        top_k = tl.load(options + TOP_K).to(tl.int32)
        found, found_ids = tl.full([LANES], BANNED, tl.float32), tl.zeros([LANES], tl.float32)
        top = tl.max(left)
        # Triton does not carry `last` through the loop if it starts as the same value as `best`.
        best, last, last_id = top, float("inf"), tl.cast(vocab, tl.float32)
        for nth in range(width):
            if (nth < top_k) | (best == last):
                first = tl.max(tl.where(left == best, block_ids, 0.0))
                cells = first.to(tl.int32) * BLOCK + lanes
                keys, own = load_keys(start + cells, cells < vocab), first * BLOCK + lane_ids
                keys = tl.where(own < tl.cast(vocab, tl.float32), keys, float("-inf"))
                # Of equal tokens the higher id goes first, so those from `bound` up are taken.
                bound = tl.where(best == last, last_id, float("inf"))
                last, last_id = best, tl.max(tl.where((keys == best) & (own < bound), own, 0.0))
                untaken = (keys < best) | ((keys == best) & (own < last_id))
                rest = tl.max(tl.where(untaken, keys, float("-inf")))
                here = place_ids == tl.cast(width - 1 - nth, tl.float32)
                found, found_ids = tl.where(here, best, found), tl.where(here, last_id, found_ids)
                left = tl.where(block_ids == first, rest, left)
                best = tl.max(left)
        found = logit_of(found)
        dropped = found < logit_of(top) + tl.load(options + MARGIN)
        found = tl.where(dropped, float("-inf"), found * tl.load(options + SCALE))
        tl.store(scaled + row * width + places, found, mask=places < width)
        tl.store(ids + row * width + places, found_ids.to(tl.int32), mask=places < width)


@triton.jit(do_not_specialize=["table_stride", "rows", "width"])
def pick_token(
    masses, ids, table, table_stride, uniforms, tokens, rows, width, LANES: tl.constexpr
):
    """`masses [rows, width]` rise to 1. Drop what top-p drops, and draw from the rest."""
    places = tl.arange(0, LANES)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        mass = tl.load(masses + row * width + places, mask=places < width, other=0.0)
        dropped = tl.max(
            tl.where(mass > 1 - tl.load(table + row * table_stride + TOP_P), 0.0, mass)
        )
        kept = tl.load(masses + row * width + width - 1) - dropped
        above = tl.sum(tl.where(mass - dropped > tl.load(uniforms + row) * kept, 1.0, 0.0))
        place = width - tl.where(above > 1.0, above, 1.0).to(tl.int32)
        tl.store(tokens + row, tl.load(ids + row * width + place).to(tokens.dtype.element_ty))


def row_tile() -> int:
    tiling = runtime.profile.tiling
    return tiling.dense * min(2 * tiling.warps_per_core, 8)


def maxima_of(logits: Tensor, table: Tensor) -> Tensor:
    rows, vocab = logits.shape
    tiles = -(-vocab // TILE)
    maxima = table.new_empty((rows, tiles * (TILE // BLOCK)))
    launch(
        find_maxima, min(rows * tiles, programs_for(logits.device)),
        logits, logits.stride(0), maxima, rows, vocab, TILE, BLOCK,
    )  # fmt: skip
    return maxima


def select(logits: Tensor, table: Tensor, scaled: Tensor, ids: Tensor) -> None:
    (rows, vocab), maxima = logits.shape, maxima_of(logits, table)
    blocks = maxima.shape[1]
    launch(
        select_best, min(rows, programs_for(logits.device)),
        logits, logits.stride(0), maxima, blocks, table, table.stride(0), scaled, ids, rows, vocab,
        scaled.shape[1], 1 << (blocks - 1).bit_length(), BLOCK, LANES,
    )  # fmt: skip


def pick(masses: Tensor, ids: Tensor, table: Tensor, uniforms: Tensor, tokens: Tensor) -> None:
    rows, width = masses.shape
    launch(
        pick_token, min(rows, programs_for(masses.device, 1)),
        masses, ids, table, table.stride(0), uniforms, tokens, rows, width, LANES, warps=1,
    )  # fmt: skip
