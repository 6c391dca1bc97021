"""Counts a new request's tokens and lists the distinct ones. Replaces vLLM's bincount."""

from __future__ import annotations

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from ascend_patches.core import runtime
from ascend_patches.device.launch import launch, programs_for
from ascend_patches.features.penalties.kernels.v2_layout import (
    CURSOR,
    LENGTH,
    LIST,
    SETTLED_CURSOR,
    SETTLED_LENGTH,
    SPARE,
)

if TYPE_CHECKING:
    from torch import Tensor


@triton.jit
def _read_block(history, start, total, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Return positions and tokens, with VOCAB for any lane that holds no valid id."""
    positions = start + tl.arange(0, BLOCK)
    tokens = tl.load(history + positions, mask=positions < total, other=-1)
    return positions, tl.where(tokens < 0, VOCAB, tl.minimum(tokens, VOCAB))


@triton.jit(do_not_specialize=["slots", "prompt_lens", "requests", "parts"])
def count_tokens(
    slots, histories, prompt_lens, total_lens, prompt_bits, counts, claims, requests, parts,
    HISTORY_STRIDE: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Fill zeroed `prompt_bits [slots, VOCAB / 32]` and `counts [slots, VOCAB]`.

    Each token also writes its position to `claims [requests, VOCAB + 1]`. One writer wins, which
    picks one occurrence of each token without relying on what an atomic returns.
    """
    for item in range(tl.program_id(0), requests * parts, tl.num_programs(0)):
        request = tl.cast(item // parts, tl.int64)
        slot = tl.load(slots + request).to(tl.int64)
        prompt_len, total = tl.load(prompt_lens + slot), tl.load(total_lens + slot)
        for start in range(item % parts * BLOCK, total, parts * BLOCK):
            history = histories + slot * HISTORY_STRIDE
            positions, tokens = _read_block(history, start, total, VOCAB, BLOCK)
            inside = positions < total
            tl.store(claims + request * (VOCAB + 1) + tokens, positions, mask=inside)
            valid = (tokens != VOCAB).to(tl.int32)
            tokens *= valid
            in_prompt = (positions < prompt_len).to(tl.int32)
            if start < prompt_len:
                words = prompt_bits + slot * ((VOCAB + 31) // 32) + (tokens >> 5)
                tl.atomic_or(words, (valid * in_prompt) << (tokens & 31), mask=inside)
            if start + BLOCK > prompt_len:
                cells = counts + slot * VOCAB + tokens
                tl.atomic_add(cells, valid * (1 - in_prompt), mask=inside)


@triton.jit(do_not_specialize=["slots", "requests"])
def list_tokens(
    slots, histories, total_lens, claims, lists, requests,
    HISTORY_STRIDE: tl.constexpr, VOCAB: tl.constexpr, CAPACITY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write each winner of `claims` to `lists [slots, LIST + CAPACITY]`."""
    for item in range(tl.program_id(0), requests, tl.num_programs(0)):
        request = tl.cast(item, tl.int64)
        slot = tl.load(slots + request).to(tl.int64)
        row = lists + slot * (LIST + CAPACITY)
        total = tl.load(total_lens + slot)
        length = 0
        for start in range(0, total, BLOCK):
            # A list that has overflowed is never read.
            if length <= CAPACITY:
                history = histories + slot * HISTORY_STRIDE
                positions, tokens = _read_block(history, start, total, VOCAB, BLOCK)
                winners = tl.load(claims + request * (VOCAB + 1) + tokens)
                won = ((winners == positions) & (tokens != VOCAB)).to(tl.int32)
                places = length + tl.cumsum(won, 0) - 1
                tl.store(
                    row + tl.where((won != 0) & (places < CAPACITY), LIST + places, SPARE), tokens
                )
                length += tl.sum(won)
        tl.store(row + LENGTH, length)
        tl.store(row + CURSOR, total)
        tl.store(row + SETTLED_LENGTH, length)
        tl.store(row + SETTLED_CURSOR, total)


def admit(
    slots: Tensor,
    histories: Tensor,
    total_lens: Tensor,
    prompt_lens: Tensor,
    prompt_bits: Tensor,
    counts: Tensor,
    lists: Tensor,
) -> None:
    requests, vocab = slots.shape[0], counts.shape[1]
    claims = counts.new_empty((requests, vocab + 1))
    programs, block = programs_for(counts.device), runtime.profile.tiling.gather
    parts = min(max(programs // requests, 1), triton.cdiv(histories.shape[1], block))
    launch(
        count_tokens, min(requests * parts, programs),
        slots, histories, prompt_lens, total_lens, prompt_bits, counts, claims, requests, parts,
        histories.stride(0), vocab, block,
    )  # fmt: skip
    launch(
        list_tokens, min(requests, programs),
        slots, histories, total_lens, claims, lists, requests,
        histories.stride(0), vocab, lists.shape[1] - LIST.value, block * 4,
    )  # fmt: skip
