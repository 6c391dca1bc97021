"""What the patch layer itself costs: at import, and at each call."""

import statistics
import subprocess
import sys
import timeit
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
import triton

from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Symbol
from ascend_patches.patching.binding import Binding
from benchmarks.targets import Results, Target


def import_seconds(package: str) -> float:
    code = f"import time; t = time.perf_counter(); import {package}; print(time.perf_counter() - t)"
    runs = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)]
    return statistics.median(runs)


@triton.jit
def _nothing(pointer):
    pass


def headline(device: torch.device) -> Results:
    # The real entry and binding, around a replacement that does nothing.
    target = next(patch for patch in loader.load() if patch.id == "v2_libdevice").targets[0]
    module: Any = ModuleType(target.symbol.module)
    module.get_num_nans = lambda logits: None
    sys.modules[module.__name__] = module
    idle = replace(target, code=Symbol(__name__, "_forward"))
    Binding("overhead", idle).bind()
    tensor = torch.zeros(1, device=device)
    _nothing[(1,)](tensor)

    def microseconds(call: Any) -> float:
        return round(min(timeit.repeat(call, number=200, repeat=5)) / 200 * 1e6, 2)

    result = {
        "benchmark": "overheads",
        "patched_call_us": microseconds(lambda: module.get_num_nans(tensor)),
        "empty_launch_us": microseconds(lambda: _nothing[(1,)](tensor)),
        "import_ascend_patches_s": round(import_seconds("ascend_patches"), 3),
        "import_torch_s": round(import_seconds("torch"), 3),
    }
    print(result)
    yield result


def _forward(original: Any, logits: torch.Tensor) -> None:
    original(logits)


def _ratio(name: str, least: float, over: str, under: str) -> Target:
    return Target(name, least, lambda results: [row[over] / row[under] for row in results])


SUITES = {"headline": headline}
TARGETS = [
    _ratio("import torch over ours", 10, "import_torch_s", "import_ascend_patches_s"),
    _ratio("a launch over a patched call", 1, "empty_launch_us", "patched_call_us"),
]
