"""What the patch layer itself costs: at import, and at each call."""

import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable

import torch
import triton

from benchmarks.contenders import RELEASES, Contender
from benchmarks.targets import Results, Target


def _import_seconds(package: str) -> float:
    code = f"import time; t = time.perf_counter(); import {package}; print(time.perf_counter() - t)"
    runs = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3)]
    return round(statistics.median(runs), 3)


def _microseconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=200, repeat=5)) / 200 * 1e6


def _idle_call() -> float:
    """`v1_top_k_top_p` wraps this function, which has nothing to do with no filter."""
    from vllm_ascend.sample import sampler

    logits = torch.zeros(1, 1)
    return _microseconds(lambda: sampler._apply_top_k_top_p_pytorch(logits, None, None))


@triton.jit
def _nothing(pointer):
    pass


def _empty_launch(device: torch.device) -> float:
    tensor = torch.zeros(1, device=device)
    return _microseconds(lambda: _nothing[(1,)](tensor))


def headline(device: torch.device) -> Results:
    peer, ours = (Contender(who, RELEASES["v1"], device.type) for who in ("vllm-ascend", "kernels"))
    original, patched = (contender.submit(_idle_call).result() for contender in (peer, ours))
    result = {
        "benchmark": "overheads",
        "patched_call_us": round(patched - original, 2),
        "empty_launch_us": round(peer.submit(_empty_launch, device).result(), 2),
        "import_ascend_patches_s": _import_seconds("ascend_patches"),
        "import_torch_s": _import_seconds("torch"),
    }
    print(result)
    yield result


def _ratio(name: str, least: float, over: str, under: str) -> Target:
    return Target(name, least, lambda results: [row[over] / row[under] for row in results])


SUITES = {"headline": headline}
TARGETS = [
    _ratio("import torch over ours", 10, "import_torch_s", "import_ascend_patches_s"),
    _ratio("a launch over a patched call", 1, "empty_launch_us", "patched_call_us"),
]
