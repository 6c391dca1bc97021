"""Times a fix beside the code that it fixes, on the workload that `ascend-patches bench` uses."""

from collections.abc import Callable
from functools import partial

import torch

from ascend_patches.core.registry import loader
from ascend_patches.harness.checks import check_of
from benchmarks.contenders import RELEASES
from benchmarks.race import Work, race
from benchmarks.targets import Result, Results, Target, speedup


def _work(patch_id: str, device: torch.device) -> Work:
    check = check_of(next(patch for patch in loader.load() if patch.id == patch_id))
    workload = check.workload(device)
    return Work(workload.step, workload.between)


def of_workload(
    patch: str, device: torch.device, release: str = RELEASES["v1"], who: str = "fixes"
) -> Result:
    # `launch_grid` counts only the launches that it splits.
    counted = None if patch == "launch_grid" else patch
    return race(patch, partial(_work, patch), device, release, {}, counted, ("vllm-ascend", who))


def suites_and_targets(
    *patches: str, release: str = RELEASES["v1"]
) -> tuple[dict[str, Callable[[torch.device], Results]], list[Target]]:
    """`release` is one that has the faults."""

    def suite(device: torch.device) -> Results:
        return (of_workload(patch, device, release) for patch in patches)

    return {"fixes": suite}, [speedup(0.95, patch) for patch in patches]
