"""What the self-check adds to a start, and the audit to a step. Each start is a new process."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from ascend_patches.core import runtime
from ascend_patches.device.timing import synchronize
from ascend_patches.harness import probe, scenarios
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.harness.v2 import V2Driver
from ascend_patches.patching import audit, process
from benchmarks import contenders
from benchmarks.targets import Result, Target

_PATCHES = {
    "v1": "v1_step,v1_penalties,v1_rejection_penalties,v1_bad_words",
    "v2": "v2_step,v2_penalties,v2_bad_words",
}
_SHARE = 0.001


def _start_patched(runner: str, device: torch.device) -> Any:
    """Return what makes the runner's driver."""
    contenders.start("kernels", contenders.RELEASES[runner], device.type)
    from benchmarks import gpu

    def driver(requests: list[Any], vocab: int) -> Any:
        with gpu.npu_names():
            return (V1Driver if runner == "v1" else V2Driver)(requests, vocab, device)

    return SimpleNamespace(driver=driver, building=gpu.npu_names)


def _audit_cost(contender: Any, vocab: int, device: torch.device) -> dict[str, float]:
    """An audited step is timed until its comparison ends, as if that held the step up."""
    rng, count = random.Random(0), 256 if device.type == "cuda" else 2
    requests = [scenarios.penalised(rng, vocab, 1024, 256, 0) for _ in range(count)]
    driver = contender.driver([replace(r, temperature=0.7, top_k=20) for r in requests], vocab)
    logits, seconds = torch.randn(count, vocab, device=device), {}
    for runtime.audit_share in (0, 1, 0, 1):
        began = time.perf_counter()
        for _ in range(count // 2):
            driver.step(logits.clone())
            audit._comparisons(os.getpid()).join()
        synchronize(device)
        seconds[runtime.audit_share] = (time.perf_counter() - began) / (count // 2)
    assert runtime.audited, "nothing was audited"
    assert not {**runtime.mismatched, **runtime.errors}, (runtime.mismatched, runtime.errors)
    return {"step_us": seconds[0] * 1e6, "audit_us": (seconds[1] - seconds[0]) * 1e6}


def _one_start(runner: str) -> dict[str, Any]:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    vocab = scenarios.VOCAB if device.type == "cuda" else 500
    contender = _start_patched(runner, device)
    # A server loads vLLM's classes and Triton's compiler whether or not it checks itself.
    warm = contender.driver([scenarios.penalised(random.Random(0), vocab, 9, 9, 1)], vocab)
    warm.step(torch.randn(warm.step_rows, vocab, device=device))
    began = time.perf_counter()
    from ascend_patches.self_check import run

    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model = probe.Model(device, vocab, dtype, 32_768, frozenset({runner, "drafts"}))
    with contender.building():
        run.at_start(process.manager(), model, lambda own: [own])
    seconds = time.perf_counter() - began
    found = {"seconds": seconds, "verdicts": dict(runtime.verdicts)}
    found["sparse_share"] = runtime.profile.tiling.sparse_share
    assert not runtime.fallbacks, runtime.verdicts
    assert set(runtime.verdicts) == set(_PATCHES[runner].split(",")), runtime.verdicts
    return found | _audit_cost(contender, vocab, device)


def _start(runner: str, cache: str) -> dict[str, Any]:
    command, env = [sys.executable, "-m", __name__, runner], {**os.environ, "XDG_CACHE_HOME": cache}
    env |= {"ASCEND_PATCHES_ONLY": _PATCHES[runner], "ASCEND_PATCHES_AUDIT": "1"}
    return json.loads(subprocess.check_output(command, env=env).splitlines()[-1])


def _starts(runner: str) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as cold, tempfile.TemporaryDirectory() as warm:
        # The first start fills Triton's cache, so that the second one is timed without compiling.
        compiling, first, later = (_start(runner, cache) for cache in (cold, warm, warm))
    result = {
        "benchmark": "safeguards",
        "runner": runner,
        "compiling_s": round(compiling["seconds"], 2),
        "first_s": round(first["seconds"], 2),
        "later_s": round(later["seconds"], 3),
        "audit_share_of_step": _SHARE * later["audit_us"] / later["step_us"],
        **{key: later[key] for key in ("audit_us", "step_us", "sparse_share", "verdicts")},
    }
    print(result, flush=True)
    yield result


SUITES = {"v1": lambda device: _starts("v1"), "v2": lambda device: _starts("v2")}
TARGETS = [
    Target(f"{limit} over {key}", 1, lambda rows, k=key, most=limit: [most / r[k] for r in rows])
    for key, limit in (("first_s", 5), ("later_s", 0.5), ("audit_share_of_step", 0.01))
]

if __name__ == "__main__":
    print(json.dumps(_one_start(sys.argv[1])))
