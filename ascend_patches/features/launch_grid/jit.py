"""Skips every empty Triton launch, and splits every one that passes Ascend's grid limit."""

import math
from collections.abc import Callable
from typing import Any

from ascend_patches.core import runtime
from ascend_patches.core.profiles import ASCEND_GRID_LIMIT
from ascend_patches.features.launch_grid.ops import launch_in_boxes


def run(
    original: Callable[..., Any], kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any
) -> Any:
    if warmup:
        return original(kernel, *args, grid=grid, warmup=True, **kwargs)
    if callable(grid):
        named = dict(zip(kernel.arg_names, args, strict=False))
        grid = grid({**_defaults(kernel), **named, **kwargs})
    programs = math.prod(grid)
    if 0 < programs <= ASCEND_GRID_LIMIT:
        return original(kernel, *args, grid=grid, warmup=False, **kwargs)
    # Every launch of the process comes by, so only those that we fix count as calls.
    runtime.count_call("launch_grid")
    return launch_in_boxes(original, kernel, tuple(grid), args, kwargs) if programs else None


def _defaults(kernel: Any) -> dict[str, Any]:
    return dict(zip(kernel.arg_names[::-1], (kernel.fn.__defaults__ or ())[::-1], strict=False))
