"""The steps of a draw from a whole row that are exact. `weights` is `[rows, blocks, BLOCK]`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from ascend_patches.device.bounds import clamp
from ascend_patches.device.launch import launch, programs_for
from ascend_patches.features.step import columns
from ascend_patches.features.step.kernels.candidates import (
    BANNED,
    MARGIN,
    ROW_WARPS,
    SCALE,
    TILE,
    TOP_P,
    load_keys,
    logit_of,
    maxima_of,
    row_tile,
)

if TYPE_CHECKING:
    from torch import Tensor

WHOLE, BLOCK = tl.constexpr(columns.WHOLE), tl.constexpr(columns.WIDE_BLOCK)


@triton.jit
def first_above(masses, so_far, places, uniform):
    """Draw a place from running sums, never one whose mass is 0. With no mass, the first."""
    so_far = tl.where(masses > 0, so_far, 0.0)
    first = tl.min(tl.where(so_far > uniform * tl.max(so_far), places.to(tl.float32), -BANNED))
    return tl.where(first < -BANNED, first, 0.0).to(tl.int32)


@triton.jit(do_not_specialize=["table_stride", "rows", "parts"])
def spread_logits(
    logits, stride, maxima, maxima_stride, table, table_stride, out, length, rows, parts, vocab,
    MAXIMA: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Fill `out [rows, length]` with each logit's scaled distance from its row's best."""
    places = tl.arange(0, MAXIMA)
    for item in range(tl.program_id(0), rows * parts, tl.num_programs(0)):
        row = tl.cast(item // parts, tl.int64)
        best = load_keys(maxima + row * maxima_stride + places, places < maxima_stride)
        top, options = tl.max(tl.minimum(best, -BANNED)), table + row * table_stride
        scale, margin = tl.load(options + SCALE), tl.load(options + MARGIN)
        for start in range(item % parts * TILE, length, parts * TILE):
            ids = start + tl.arange(0, TILE)
            keys = tl.minimum(load_keys(logits + row * stride + ids, ids < vocab), -BANNED)
            distance = logit_of(keys) - top
            scaled = tl.where(distance < margin, float("-inf"), distance * scale)
            tl.store(out + row * length + ids, scaled, mask=ids < length)


@triton.jit(do_not_specialize=["uniforms", "count", "items"])
def pick_blocks(
    weights, masses, so_far, uniforms, chosen, inside, blocks, count, items, BLOCKS: tl.constexpr
):
    """Draw `count` blocks for each row into `chosen`, and copy their weights to `inside`."""
    places, lanes = tl.arange(0, BLOCKS), tl.arange(0, BLOCK)
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        first = tl.cast(item // count, tl.int64) * blocks
        own = tl.load(masses + first + places, mask=places < blocks, other=0.0)
        sums = tl.load(so_far + first + places, mask=places < blocks, other=0.0)
        block = first_above(own, sums, places, tl.load(uniforms + item))
        tl.store(chosen + item, block)
        copied = tl.load(weights + (first + block) * BLOCK + lanes)
        tl.store(inside + tl.cast(item, tl.int64) * BLOCK + lanes, copied)


@triton.jit(do_not_specialize=["uniforms", "count", "table_stride", "rows"])
def try_tokens(
    weights, length, chosen, so_far, uniforms, count, inverses, table, table_stride, tokens, rows,
    TILE: tl.constexpr,
):  # fmt: skip
    """Draw in each chosen block until a token's betters hold less than top-p, or none is left."""
    places, lanes = tl.arange(0, BLOCK), tl.arange(0, TILE)
    lane_ids = lanes.to(tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        start, unit = weights + tl.cast(row, tl.int64) * length, tl.load(inverses + row) * WHOLE
        limit = (tl.load(table + row * table_stride + TOP_P) * WHOLE).to(tl.int32)
        token, mass = 0, limit + 1
        for nth in range(count):
            if mass >= limit:
                item = row * count + nth
                block = clamp(tl.load(chosen + item), 0, length // BLOCK - 1) * BLOCK
                own = tl.load(start + block + places)
                sums = tl.load(so_far + tl.cast(item, tl.int64) * BLOCK + places)
                token = block + first_above(
                    own, sums, places, tl.load(uniforms + rows * count + item)
                )
                pivot, shares = tl.load(start + token), tl.zeros([TILE], tl.int32)
                for first in range(0, tl.where(nth + 1 < count, length, 0), TILE):
                    some = tl.load(start + first + lanes, mask=first + lanes < length, other=0.0)
                    later = lane_ids > tl.cast(token - first, tl.float32)
                    better = (some > pivot) | ((some == pivot) & later)
                    shares += (tl.where(better, some, 0.0) * unit).to(tl.int32)
                mass = tl.sum(shares)
        tl.store(tokens + row, tl.cast(token, tl.int64))


def spread(logits: Tensor, table: Tensor, weights: Tensor) -> None:
    (rows, vocab), maxima = logits.shape, maxima_of(logits, table)
    programs, count = programs_for(logits.device, 8), maxima.shape[1]
    parts = min(max(programs // rows, 1), -(-vocab // TILE))
    launch(
        spread_logits, min(rows * parts, programs),
        logits, logits.stride(0), maxima, count, table, table.stride(0), weights, weights.stride(0),
        rows, parts, vocab, 1 << (count - 1).bit_length(), TILE, warps=8,
    )  # fmt: skip


def draw_blocks(
    weights: Tensor,
    masses: Tensor,
    so_far: Tensor,
    uniforms: Tensor,
    chosen: Tensor,
    inside: Tensor,
) -> None:
    (rows, count), blocks = chosen.shape, weights.shape[1]
    launch(
        pick_blocks, min(rows * count, programs_for(weights.device)),
        weights, masses, so_far, uniforms, chosen, inside, blocks, count, rows * count,
        1 << (blocks - 1).bit_length(),
    )  # fmt: skip


def draw_tokens(
    weights: Tensor, chosen: Tensor, so_far: Tensor, uniforms: Tensor, inverses: Tensor,
    table: Tensor, tokens: Tensor,
) -> None:  # fmt: skip
    rows, count = chosen.shape
    launch(
        try_tokens, min(rows, programs_for(weights.device, ROW_WARPS)),
        weights, weights.stride(0), chosen, so_far, uniforms, count, inverses, table,
        table.stride(0), tokens, rows, row_tile(), warps=ROW_WARPS,
    )  # fmt: skip
