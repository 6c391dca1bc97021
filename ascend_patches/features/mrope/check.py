from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ascend_patches.harness import worker
from ascend_patches.harness.checks import Case, Check, Workload, assert_close, float_dtypes

_POSITIONS = 512
_QWEN3_VL = (128, [24, 20, 20], True)


def layer(
    head: int,
    sections: list[int],
    interleaved: bool,
    dtype: torch.dtype,
    device: torch.device,
    neox: bool = True,
) -> Any:
    from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

    shape = (head, 2 * sum(sections), _POSITIONS, 10_000.0, neox, dtype)
    return MRotaryEmbedding(*shape, mrope_section=sections, mrope_interleaved=interleaved).to(
        device
    )


def forward(rope: Any) -> Any:
    """The method that a worker's layer binds. A machine with no platform has no such choice."""
    return rope.forward_oot if worker.is_ascend() else rope.forward_cuda


def inputs(rope: Any, tokens: int, q_heads: int, k_heads: int) -> list[torch.Tensor]:
    """Positions, then q and k as strided views of one tensor."""
    sizes = [heads * rope.head_size for heads in (q_heads, k_heads, k_heads)]
    qkv = torch.randn(tokens, sum(sizes)).to(rope.cos_sin_cache)
    return [torch.randint(_POSITIONS, (3, tokens)).to(qkv.device), *qkv.split(sizes, 1)[:2]]


def _compare(make_layer: Any, tokens: int, q_heads: int, k_heads: int, text: bool = False) -> None:
    torch.manual_seed(0)
    rope = make_layer()
    # A second call shows whether anything of the first was kept.
    for _ in range(2):
        positions, q, k = inputs(rope, tokens, q_heads, k_heads)
        positions = positions[0] if text else positions
        expected = rope.forward_native(positions, q.clone(), k.clone())
        for pair in zip(forward(rope)(positions, q, k), expected, strict=True):
            # The reference rounds after every product; the kernel, once.
            assert_close(*pair, ulps=8)


def _cases(device: torch.device) -> Iterator[Case]:
    def of(*shape: Any, dtype: torch.dtype = torch.float16, neox: bool = True) -> Any:
        head, sections, interleaved = shape
        return partial(_compare, partial(layer, head, sections, interleaved, dtype, device, neox))

    for dtype in float_dtypes():
        yield Case(f"interleaved, {dtype}", partial(of(*_QWEN3_VL, dtype=dtype), 5, 7, 3))
    yield Case("contiguous", partial(of(128, [24, 20, 20], False), 5, 28, 4))
    yield Case(
        "a rotary part narrower than the head", partial(of(256, [11, 11, 10], True), 5, 3, 1)
    )
    yield Case("pairs side by side", partial(of(128, [16, 8, 8], False, neox=False), 5, 4, 2))
    yield Case("text alone", partial(of(*_QWEN3_VL), 5, 4, 2, text=True))
    tokens = 41 if device.type == "cpu" else 70_000
    yield Case(f"{tokens:,} tokens", partial(of(*_QWEN3_VL), tokens, 4, 1))


def _workload(device: torch.device) -> Workload:
    rope = layer(*_QWEN3_VL, torch.float16, device)
    tokens = 16 if device.type == "cpu" else 8192
    return Workload(f"{tokens:,} tokens", partial(forward(rope), *inputs(rope, tokens, 32, 8)))


CHECKS = {"mrope": Check(_cases, _workload)}
