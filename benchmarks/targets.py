"""The speed targets. A speed-up is over the faster of vLLM and vllm-ascend."""

from collections.abc import Iterator
from typing import Any

Result = dict[str, Any]
_SPEEDUPS = [
    (25, {"benchmark": "v2_penalties", "requests": 256, "drafts": 3, "history": 1280}),
    (0.95, {"benchmark": "v2_penalties"}),
    (3, {"benchmark": "v2_bad_words", "requests": 256, "drafts": 3}),
    (0.95, {"benchmark": "v2_bad_words"}),
    (20, {"benchmark": "v1_penalties_cuda", "requests": 256, "output": 1024}),
    (20, {"benchmark": "v1_penalties_cuda", "requests": 256, "output": 8192}),
    (0.95, {"benchmark": "v1_penalties_cuda"}),
    (10, {"benchmark": "v1_penalties_cpu"}),
    (1.3, {"benchmark": "mrope", "tokens": 8192}),
]


def _figures(results: list[Result]) -> Iterator[tuple[str, list[float], float]]:
    """Yield each target's name, the figures that it covers, and the least that they may be."""
    for least, shape in _SPEEDUPS:
        name = " ".join(f"{k}={v}" for k, v in shape.items()).removeprefix("benchmark=")
        yield name, [r["speedup"] for r in results if shape.items() <= r.items()], least
    shares = [r["share_of_copy_bandwidth"] for r in results if r.get("tokens", 0) >= 8192]
    yield "mrope, share of the copy bandwidth", shares, 0.8
    for r in results:
        if r["benchmark"] == "overheads":
            yield "import torch over ours", [r["import_torch_s"] / r["import_ascend_patches_s"]], 10
            yield "a launch over a patched call", [r["empty_launch_us"] / r["patched_call_us"]], 1
    yield "growth in work over growth in time", list(_headroom(results)), 1


def _step(result: Result) -> float:
    return max(result["ours"]["host"], result["ours"]["device"])


def _headroom(results: list[Result]) -> Iterator[float]:
    """Compare our times at every two shapes that differ in one size, by 8 times or more."""
    sizes = ("requests", "history", "output", "tokens")
    for small in results:
        for large in results:
            differing = [
                k for k in ("benchmark", "drafts", "vocab", *sizes) if small.get(k) != large.get(k)
            ]
            if len(differing) == 1 and differing[0] in sizes:
                growth = large[differing[0]] / small[differing[0]]
                if growth >= 8:
                    yield growth * _step(small) / _step(large)


def report(results: list[Result]) -> bool:
    met = True
    for name, figures, least in _figures(results):
        if figures:
            verdict = "met" if min(figures) >= least else "MISSED"
            met &= min(figures) >= least
            print(
                f"{verdict:6} {name}: {min(figures):.2f} at worst of {len(figures)}, target {least}"
            )
    return met
