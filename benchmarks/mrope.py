"""mRoPE with its gather, on strided views of one qkv tensor, and the bandwidth that it reaches."""

from typing import Any

import torch

from ascend_patches.device.timing import median_microseconds
from benchmarks.contenders import RELEASES
from benchmarks.race import Work, race
from benchmarks.targets import LINEAR_GROWTH, Result, Results, Target, cost, speedup

_HEAD, _Q_HEADS, _K_HEADS = 128, 32, 8


def _work(device: torch.device, tokens: int) -> Work:
    from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

    # Triton's interpreter cannot compute in bf16, as vLLM's kernel does.
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    style = {"mrope_section": [24, 20, 20], "mrope_interleaved": True}
    layer = MRotaryEmbedding(_HEAD, _HEAD, 8192, 10_000.0, True, dtype, **style).to(device)
    # Images of 32 x 32 patches, one after another.
    index = torch.arange(tokens, device=device)
    positions = index // 1024 * 32 + torch.stack((index * 0, index // 32 % 32, index % 32))
    sizes = [heads * _HEAD for heads in (_Q_HEADS, _K_HEADS, _K_HEADS)]
    q, k, _ = torch.randn(tokens, sum(sizes), device=device).to(dtype).split(sizes, 1)

    def check() -> dict[str, Any]:
        return {"answer": torch.cat(layer(positions, q, k), 1)[-16:].half().cpu().numpy()}

    return Work(lambda: layer(positions, q, k), check=check)


def _copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written a microsecond, in a copy far larger than any cache."""
    source = torch.randn(1 << (30 if device.type == "cuda" else 10), device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_microseconds(lambda: target.copy_(source), device)


def headline(device: torch.device) -> Results:
    bandwidth = _copy_bandwidth(device)
    for tokens in (2, 256, 8192, 32_768, 131_072) if device.type == "cuda" else (2,):
        result = race("mrope", _work, device, RELEASES["v2"], {"tokens": tokens}, "mrope")
        moved = 2 * tokens * (_Q_HEADS + _K_HEADS) * _HEAD * torch.bfloat16.itemsize
        share = moved / cost(result["kernels"]) / bandwidth
        print(f"  {share:.0%} of {bandwidth / 1e6:.2f} TB/s")
        yield result | {"share_of_copy_bandwidth": round(share, 3)}


def _shares(results: list[Result]) -> list[float]:
    return [row["share_of_copy_bandwidth"] for row in results if row["tokens"] >= 8192]


SUITES = {"headline": headline}
TARGETS = [
    speedup(1.3, "mrope", tokens=8192),
    Target("mrope, share of the copy bandwidth", 0.8, _shares),
    LINEAR_GROWTH,
]
