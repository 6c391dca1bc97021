"""mRoPE with its gather, on strided views of one qkv tensor, and the bandwidth that it reaches."""

import functools
from typing import Any

import torch

from benchmarks.harness import assert_same, compare, measure, patch, with_warm_hosts
from benchmarks.peers import Peer
from benchmarks.targets import LINEAR_GROWTH, Result, Results, Target, speedup

VLLM, ASCEND = "0.35.0", "0.35.0rc1"
_MODULE = "vllm.model_executor.layers.rotary_embedding.mrope"
_METHODS = {
    "MRotaryEmbedding": ("forward_cuda", "forward_native"),
    "AscendMRotaryEmbedding": ("forward_triton",),
}
_HEAD, _Q_HEADS, _K_HEADS = 128, 32, 8


def _dtype(device: torch.device) -> torch.dtype:
    """Triton's interpreter cannot compute in bf16, as vLLM's kernel does."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


@functools.cache
def _forwards(device: torch.device) -> dict[str, Any]:
    angles = torch.rand(32_768, _HEAD // 2, device=device) * 6
    cache = torch.cat((angles.cos(), angles.sin()), 1).to(_dtype(device))
    found = {}
    for who in ("vllm", "vllm-ascend", "ours"):
        peer = Peer(None, _METHODS, vllm=VLLM, vllm_ascend=ASCEND)
        if who == "vllm-ascend":
            layer = peer.get("vllm_ascend.ops.rotary_embedding:AscendMRotaryEmbedding")()
        else:
            layer = peer.get(f"{_MODULE}:MRotaryEmbedding")()
        if who == "ours":
            patch(peer, VLLM, "mrope")
        vars(layer).update(
            cos_sin_cache=cache,
            _match_cos_sin_cache_dtype=lambda query: cache,
            _ASCEND_TRITON_GRID_LIMIT=1 << 31,
            mrope_section=[24, 20, 20],
            mrope_interleaved=True,
            is_neox_style=True,
            head_size=_HEAD,
            rotary_dim=_HEAD,
        )
        found[who] = layer.forward_triton if who == "vllm-ascend" else layer.forward_cuda
    return found


@functools.cache
def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written a microsecond, in a copy far larger than any cache."""
    source = torch.randn(1 << (28 if device.type == "cuda" else 20), device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / measure(lambda: target.copy_(source), device).step


def step(device: torch.device, tokens: int) -> Result:
    # Images of 32 x 32 patches, one after another.
    index = torch.arange(tokens, device=device)
    positions = index // 1024 * 32 + torch.stack((index * 0, index // 32 % 32, index % 32))
    sizes = [heads * _HEAD for heads in (_Q_HEADS, _K_HEADS, _K_HEADS)]
    fresh = torch.randn(tokens, sum(sizes), device=device).to(_dtype(device))
    timings, results, steps = {}, {}, {}
    for who, forward in _forwards(device).items():
        q, k, _ = fresh.clone().split(sizes, 1)
        results[who] = torch.cat(forward(positions, q, k), 1)
        steps[who] = functools.partial(forward, positions, q, k)
        timings[who] = measure(steps[who], device)
    timings = with_warm_hosts(timings, steps)
    assert_same(results, tolerance=0.05)
    result = compare("mrope", {"tokens": tokens}, timings)
    reached = 2 * (q.nbytes + k.nbytes) / timings["ours"].step
    result["share_of_copy_bandwidth"] = round(reached / copy_bandwidth(device), 3)
    result["copy_terabytes_a_second"] = round(copy_bandwidth(device) / 1e6, 2)
    print(f"  {result['share_of_copy_bandwidth']:.0%} of {result['copy_terabytes_a_second']} TB/s")
    return result


def headline(device: torch.device) -> Results:
    for tokens in (1, 256, 8192, 32_768, 131_072) if device.type == "cuda" else (1,):
        yield step(device, tokens)


def _shares(results: list[Result]) -> list[float]:
    return [row["share_of_copy_bandwidth"] for row in results if row["tokens"] >= 8192]


SUITES = {"headline": headline}
TARGETS = [
    speedup(1.3, "mrope", tokens=8192),
    Target("mrope, share of the copy bandwidth", 0.8, _shares),
    LINEAR_GROWTH,
]
