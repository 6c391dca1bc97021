from collections.abc import Iterator
from functools import partial

import torch
from triton.runtime.jit import JITFunction

from ascend_patches.features.launch_grid import kernels
from ascend_patches.features.launch_grid.ops import launch_in_boxes
from ascend_patches.harness.checks import Case, Check, Workload


def number(grid: tuple[int, int], device: torch.device) -> None:
    cells = torch.full(grid, -1, dtype=torch.int32, device=device)
    if device.type == "cpu":
        # The interpreter has no limit and would take minutes over a full grid, so set a low one.
        def run(kernel: JITFunction, *args: object, **kwargs: object) -> None:
            kernel.run(*args, **kwargs)

        launch_in_boxes(run, kernels.number_programs, grid, (cells,), {}, limit=8)
    else:
        kernels.apply(cells)
    torch.testing.assert_close(cells.cpu().flatten(), torch.arange(cells.numel()).int())


def _launch_nothing(device: torch.device) -> None:
    cells = torch.full((1,), -1, dtype=torch.int32, device=device)
    JITFunction.run(kernels.number_programs, cells, grid=(0, 1), warmup=False)
    torch.testing.assert_close(cells.item(), -1)


def _cases(device: torch.device) -> Iterator[Case]:
    yield Case("an empty grid", partial(_launch_nothing, device))
    small, large = [(7, 3), (2, 11)], [(439, 149), (440, 149), (8192, 149), (2, 70_000)]
    for grid in small if device.type == "cpu" else large:
        yield Case(f"a grid of {grid[0]:,} x {grid[1]:,}", partial(number, grid, device))


def _workload(device: torch.device) -> Workload:
    cells = torch.empty(4, 10, dtype=torch.int32, device=device)
    return Workload("a launch within the limit", partial(kernels.apply, cells))


CHECKS = {"launch_grid": Check(_cases, _workload)}
