"""Multimodal rotary embedding, with the gather of cos and sin inside the kernel."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import triton
import triton.language as tl

from ascend_patches.core import runtime
from ascend_patches.device.bounds import clamp
from ascend_patches.device.launch import Launcher, programs_for

if TYPE_CHECKING:
    from torch import Tensor

_WARPS = 2


@triton.jit
def _angles(cache, position, cached, HALF: tl.constexpr, LANES: tl.constexpr):
    lanes = tl.arange(0, LANES)
    row = cache + clamp(position.to(tl.int64), 0, cached - 1) * (2 * HALF)
    cos = tl.load(row + lanes, mask=lanes < HALF, other=0)
    sin = tl.load(row + HALF + lanes, mask=lanes < HALF, other=0)
    return cos.to(tl.float32), sin.to(tl.float32)


@triton.jit
def _rotate_heads(
    source, target, cos, sin,
    HEADS: tl.constexpr, AT_ONCE: tl.constexpr, HEAD: tl.constexpr, HALF: tl.constexpr,
    LANES: tl.constexpr, REST: tl.constexpr, NEOX: tl.constexpr,
):  # fmt: skip
    for start in range(0, HEADS, AT_ONCE):
        heads = start + tl.arange(0, AT_ONCE)[:, None]
        if NEOX:
            lanes = tl.arange(0, LANES)[None, :]
            inside = (heads < HEADS) & (lanes < HALF)
            x = tl.load(source + heads * HEAD + lanes, mask=inside).to(tl.float32)
            y = tl.load(source + heads * HEAD + HALF + lanes, mask=inside).to(tl.float32)
            tl.store(target + heads * HEAD + lanes, x * cos - y * sin, mask=inside)
            tl.store(target + heads * HEAD + HALF + lanes, y * cos + x * sin, mask=inside)
        else:
            lanes = tl.arange(0, 2 * LANES)[None, :]
            inside = (heads < HEADS) & (lanes < 2 * HALF)
            pairs = tl.load(source + heads * HEAD + lanes, mask=inside).to(tl.float32)
            x, y = tl.split(tl.reshape(pairs, [AT_ONCE, LANES, 2]))
            pairs = tl.reshape(tl.join(x * cos - y * sin, y * cos + x * sin), [AT_ONCE, 2 * LANES])
            tl.store(target + heads * HEAD + lanes, pairs, mask=inside)
        if REST > 0:
            rest = 2 * HALF + tl.arange(0, REST)[None, :]
            kept = (heads < HEADS) & (rest < HEAD)
            unrotated = tl.load(source + heads * HEAD + rest, mask=kept)
            tl.store(target + heads * HEAD + rest, unrotated, mask=kept)


@triton.jit(do_not_specialize=["positions", "axis_stride", "token_stride", "cached", "tokens"])
def rotate(
    positions, axis_stride, token_stride, cache, cached, tokens,
    q, q_stride, q_out, q_out_stride, k, k_stride, k_out, k_out_stride,
    Q_HEADS: tl.constexpr, Q_AT_ONCE: tl.constexpr, K_HEADS: tl.constexpr, K_AT_ONCE: tl.constexpr,
    HEAD: tl.constexpr, HALF: tl.constexpr, LANES: tl.constexpr, REST: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr, NEOX: tl.constexpr,
):  # fmt: skip
    """`positions [3, tokens]`, `cache [cached, 2 * HALF]`, `q` and `k` `[tokens, heads * HEAD]`.

    Each axis's cos and sin are read as whole rows and then selected, since on Ascend a gather by
    lane would run one lane at a time. An output may be its own input.
    """
    lanes = tl.arange(0, LANES)
    index = lanes.to(tl.float32)
    if INTERLEAVED:
        axis = (lanes % 3).to(tl.float32)
        by_height = (axis == 1) & (index < 3 * HEIGHT)
        by_width = (axis == 2) & (index < 3 * WIDTH)
    else:
        by_height = index >= HALF - HEIGHT - WIDTH
        by_width = index >= HALF - WIDTH
    for item in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(item, tl.int64)
        at = positions + token * token_stride
        cos_t, sin_t = _angles(cache, tl.load(at), cached, HALF, LANES)
        cos_h, sin_h = _angles(cache, tl.load(at + axis_stride), cached, HALF, LANES)
        cos_w, sin_w = _angles(cache, tl.load(at + 2 * axis_stride), cached, HALF, LANES)
        cos = tl.where(by_width, cos_w, tl.where(by_height, cos_h, cos_t))[None, :]
        sin = tl.where(by_width, sin_w, tl.where(by_height, sin_h, sin_t))[None, :]
        _rotate_heads(
            q + token * q_stride, q_out + token * q_out_stride, cos, sin,
            Q_HEADS, Q_AT_ONCE, HEAD, HALF, LANES, REST, NEOX,
        )  # fmt: skip
        _rotate_heads(
            k + token * k_stride, k_out + token * k_out_stride, cos, sin,
            K_HEADS, K_AT_ONCE, HEAD, HALF, LANES, REST, NEOX,
        )  # fmt: skip


def _padded(size: int) -> int:
    return 1 << (size - 1).bit_length() if size else 0


def apply(
    positions: Tensor,
    cache: Tensor,
    q: Tensor,
    q_out: Tensor,
    k: Tensor,
    k_out: Tensor,
    head: int,
    sections: Sequence[int],
    interleaved: bool,
    neox: bool,
) -> None:
    (tokens, q_width), (cached, width) = q.shape, cache.shape
    layout = (head, width // 2, sections[1], sections[2], interleaved, neox)
    launcher = _launcher(
        q_width // head, k.shape[1] // head, runtime.profile.tiling.rotary, *layout
    )
    # Text has one position a token, which serves all three axes.
    axis_stride, token_stride = (0, *positions.stride())[-2:]
    launcher(
        min(tokens, programs_for(q.device, _WARPS)),
        positions, axis_stride, token_stride, cache, cached, tokens,
        q, q.stride(0), q_out, q_out.stride(0), k, k.stride(0), k_out, k_out.stride(0),
    )  # fmt: skip


@functools.cache
def _launcher(q_heads: int, k_heads: int, tile: int, head: int, half: int, *style: int) -> Launcher:
    # A tile's rows must be multiples of 32 bytes in Ascend's buffer.
    lanes, rest = (size and max(_padded(size), 16) for size in (half, head - 2 * half))
    at_once = max(tile // max(lanes, rest), 1)
    return Launcher(
        rotate, q_heads, min(at_once, _padded(q_heads)), k_heads, min(at_once, _padded(k_heads)),
        head, half, lanes, rest, *style, num_warps=_WARPS,
    )  # fmt: skip
