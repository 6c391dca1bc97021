from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ascend_patches.core import runtime
from ascend_patches.device import backend
from ascend_patches.features.launch_grid.ops import launch_in_boxes
from ascend_patches.harness.checks import REPEATS, Case, Check, Model, Workload, assert_close

_kernels = partial(backend.kernels, f"{__package__}.kernels")


def _number(grid: tuple[int, int], device: torch.device) -> None:
    cells = torch.full(grid, -1, dtype=torch.int32, device=device)
    if device.type == "cpu":
        # The interpreter has no limit and would take minutes over a full grid, so set a low one.
        def run(kernel: Any, *args: object, **kwargs: object) -> None:
            kernel.run(*args, **kwargs)

        launch_in_boxes(run, _kernels().number_programs, grid, (cells,), {}, limit=8)
    else:
        _kernels().apply(cells)
    assert_close(cells.flatten(), torch.arange(cells.numel()))


def _launch_nothing(device: torch.device) -> None:
    from triton.runtime.jit import JITFunction

    cells = torch.full((1,), -1, dtype=torch.int32, device=device)
    JITFunction.run(_kernels().number_programs, cells, grid=(0, 1), warmup=False)
    assert_close(cells, torch.tensor([-1]))


def _cases(device: torch.device) -> Iterator[Case]:
    yield Case("an empty grid", partial(_launch_nothing, device))
    small, large = [(7, 3), (2, 11)], [(439, 149), (440, 149), (8192, 149), (2, 70_000)]
    for grid in small if device.type == "cpu" else large:
        yield Case(f"a grid of {grid[0]:,} x {grid[1]:,}", partial(_number, grid, device))


def _trial(model: Model) -> None:
    runtime.count_call("launch_grid")
    for grid in [(3, 3)] if model.device.type == "cpu" else [(440, 149)] * REPEATS:
        _number(grid, model.device)


def _workload(model: Model) -> Workload:
    cells = torch.empty(4, 10, dtype=torch.int32, device=model.device)
    return Workload("a launch within the limit", partial(_kernels().apply, cells))


CHECKS = {"launch_grid": Check(_cases, _workload, compare=_trial)}
