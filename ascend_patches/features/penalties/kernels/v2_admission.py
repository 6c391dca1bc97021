"""Counts new requests' tokens and lists the distinct ones. Replaces vLLM's bincount.

It takes four launches, since none may read what it has written. They use no lock: the only atomic
is an add, which Ascend does in hardware. All four share these arguments:

    joins        fp32: each joining request's slot, from `first` on; before that, all strengths
    flags        [requests at once, TILES * TILE] int8: which tokens a prompt holds
    sizes        [requests at once, TILES]: how many distinct tokens each tile has
    prompt_bits  [slots, VOCAB / 32], counts [slots, VOCAB], lists [slots, LIST + CAPACITY]
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import triton
import triton.language as tl

from ascend_patches.core import runtime
from ascend_patches.device.bounds import clamp
from ascend_patches.device.launch import Launcher, programs_for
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

_VARYING = ["joins", "first", "requests", "slot_count"]


@triton.jit
def _slot_of(joins, index, slot_count):
    return clamp(tl.load(joins + index).to(tl.int32), 0, slot_count - 1).to(tl.int64)


@triton.jit
def _seen_in_tile(flags, counts, tile, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """Return the tile's ids, and 1.0 for each that the request has seen."""
    ids = tile * TILE + tl.arange(0, TILE)
    counted = tl.load(counts + ids, mask=ids < VOCAB, other=0).to(tl.float32)
    return ids, tl.minimum(tl.load(flags + ids).to(tl.float32) + counted, 1.0)


@triton.jit(do_not_specialize=_VARYING)
def clear_slots(
    joins, first, requests, flags, counts, strengths,
    slot_count, VOCAB: tl.constexpr, TILES: tl.constexpr, TILE: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Zero the flags and counts. Copying the strengths here spares the host a second upload."""
    blocks = (TILES * TILE + BLOCK - 1) // BLOCK
    for item in range(tl.program_id(0), requests * blocks, tl.num_programs(0)):
        request = tl.cast(item // blocks, tl.int64)
        slot = _slot_of(joins, first + request, slot_count)
        ids = item % blocks * BLOCK + tl.arange(0, BLOCK)
        tl.store(flags + request * (TILES * TILE) + ids, 0, mask=ids < TILES * TILE)
        tl.store(counts + slot * VOCAB + ids, 0, mask=ids < VOCAB)
    for start in range(tl.program_id(0) * BLOCK, slot_count * 3, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(
            strengths + at, tl.load(joins + at, mask=at < slot_count * 3), mask=at < slot_count * 3
        )


@triton.jit(do_not_specialize=[*_VARYING, "prompt_lens", "parts"])
def mark_tokens(
    joins, first, requests, prompt_lens, parts, flags, counts, histories, total_lens,
    slot_count, VOCAB: tl.constexpr, TILES: tl.constexpr, TILE: tl.constexpr,
    HISTORY_STRIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Flag the prompt's tokens, and count the output's."""
    for item in range(tl.program_id(0), requests * parts, tl.num_programs(0)):
        request = tl.cast(item // parts, tl.int64)
        slot = _slot_of(joins, first + request, slot_count)
        history = histories + slot * HISTORY_STRIDE
        total = clamp(tl.load(total_lens + slot), 0, HISTORY_STRIDE)
        prompt_len = clamp(tl.load(prompt_lens + slot), 0, total)
        for start in range(item % parts * BLOCK, prompt_len, parts * BLOCK):
            at = start + tl.arange(0, BLOCK)
            tokens = tl.load(history + at, mask=at < prompt_len, other=-1)
            # Idle lanes write a zero past the vocabulary's end.
            valid = clamp(tokens, 0, VOCAB - 1) == tokens
            cells = flags + request * (TILES * TILE) + tl.where(valid, tokens, VOCAB)
            tl.store(cells, tl.where(valid, 1, 0).to(tl.int8))
        for start in range(prompt_len + item % parts * BLOCK, total, parts * BLOCK):
            at = start + tl.arange(0, BLOCK)
            tokens = tl.load(history + at, mask=at < total, other=-1)
            inside = clamp(tokens, 0, VOCAB - 1)
            tl.atomic_add(counts + slot * VOCAB + inside, tl.where(inside == tokens, 1, 0))


@triton.jit(do_not_specialize=_VARYING)
def pack_flags(
    joins, first, requests, flags, counts, prompt_bits, sizes,
    slot_count, VOCAB: tl.constexpr, TILES: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Fill `prompt_bits` and `sizes`."""
    bits = 1 << tl.arange(0, 32)
    for item in range(tl.program_id(0), requests * TILES, tl.num_programs(0)):
        request, tile = tl.cast(item // TILES, tl.int64), item % TILES
        slot = _slot_of(joins, first + request, slot_count)
        its_flags = flags + request * (TILES * TILE)
        _, seen = _seen_in_tile(its_flags, counts + slot * VOCAB, tile, VOCAB, TILE)
        tl.store(sizes + item, tl.sum(seen).to(tl.int32))
        words = tile * (TILE // 32) + tl.arange(0, TILE // 32)
        flagged = tl.load(its_flags + words[:, None] * 32 + tl.arange(0, 32)[None, :])
        packed = tl.sum(flagged.to(tl.int32) * bits[None, :], 1)
        its_bits = prompt_bits + slot * ((VOCAB + 31) // 32)
        tl.store(its_bits + words, packed, mask=words < (VOCAB + 31) // 32)


@triton.jit(do_not_specialize=_VARYING)
def list_tokens(
    joins, first, requests, flags, counts, sizes, total_lens, lists,
    slot_count, VOCAB: tl.constexpr, TILES: tl.constexpr, TILE: tl.constexpr,
    ALL_TILES: tl.constexpr, CAPACITY: tl.constexpr,
):  # fmt: skip
    """List each tile's tokens after those of the tiles before it."""
    for item in range(tl.program_id(0), requests * TILES, tl.num_programs(0)):
        request, tile = tl.cast(item // TILES, tl.int64), item % TILES
        size = clamp(tl.load(sizes + item), 0, TILE)
        if (size > 0) | (tile == TILES - 1):
            slot = _slot_of(joins, first + request, slot_count)
            listed = lists + slot * (LIST + CAPACITY)
            tiles = tl.arange(0, ALL_TILES)
            earlier = tl.load(sizes + request * TILES + tiles, mask=tiles < tile, other=0)
            length = tl.sum(earlier.to(tl.float32)).to(tl.int32)
            its_flags = flags + request * (TILES * TILE)
            ids, seen = _seen_in_tile(its_flags, counts + slot * VOCAB, tile, VOCAB, TILE)
            append(listed, length, tl.where(seen > 0, ids.to(tl.float32), -1.0), size, CAPACITY)
            if tile == TILES - 1:
                total = tl.load(total_lens + slot)
                tl.store(listed + LENGTH, length + size)
                tl.store(listed + CURSOR, total)
                tl.store(listed + SETTLED_LENGTH, length + size)
                tl.store(listed + SETTLED_CURSOR, total)


def scratch_widths(vocab: int) -> tuple[int, int]:
    """Of `flags` and `sizes`. Tiles reach past the vocabulary, which gives idle lanes a place."""
    tile = runtime.profile.tiling.listing
    return (vocab // tile + 1) * tile, vocab // tile + 1


def prepare(
    histories: Tensor,
    total_lens: Tensor,
    strengths: Tensor,
    prompt_bits: Tensor,
    counts: Tensor,
    lists: Tensor,
    flags: Tensor,
    sizes: Tensor,
) -> Callable[[Tensor, int, int, Tensor], None]:
    """Return the launches of an admission over these tables."""
    tiling, (slots, vocab), tiles = runtime.profile.tiling, counts.shape, sizes.shape[1]
    shape, width = (slots, vocab, tiles, tiling.listing), histories.stride(0)
    programs, narrow_programs = programs_for(counts.device), programs_for(counts.device, 2)
    clear = Launcher(clear_slots, flags, counts, strengths, *shape, tiling.dense)
    mark = Launcher(mark_tokens, flags, counts, histories, total_lens, *shape, width, tiling.gather)
    pack = Launcher(pack_flags, flags, counts, prompt_bits, sizes, *shape, num_warps=1)
    enter = Launcher(
        list_tokens, flags, counts, sizes, total_lens, lists,
        *shape, max(triton.next_power_of_2(tiles), 8), lists.shape[1] - LIST.value, num_warps=1,
    )  # fmt: skip
    blocks, most_parts = -(-vocab // tiling.dense), -(-width // tiling.gather)

    def admit(joins: Tensor, first: int, requests: int, prompt_lens: Tensor) -> None:
        parts = min(programs // requests or 1, most_parts)
        clear(min(requests * blocks, programs), joins, first, requests)
        mark(min(requests * parts, programs), joins, first, requests, prompt_lens, parts)
        pack(min(requests * tiles, narrow_programs), joins, first, requests)
        enter(min(requests * tiles, narrow_programs), joins, first, requests)

    return admit
