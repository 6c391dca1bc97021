"""Skips every empty Triton launch, and splits every one that passes Ascend's grid limit."""

import math
from collections.abc import Callable
from functools import partial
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
    if 0 < math.prod(grid) <= ASCEND_GRID_LIMIT:
        return original(kernel, *args, grid=grid, warmup=False, **kwargs)
    # Every launch of the process comes by, so only those that we fix count as calls.
    runtime.count_call("launch_grid")
    if math.prod(grid):
        launch_in_boxes(original, kernel, tuple(grid), args, kwargs)
    binary = original(kernel, *args, grid=(1,), warmup=True, **kwargs)
    if binary is None:  # the interpreter has none
        return None
    named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    return _Binary(binary, partial(run, original, kernel, warmup=False), kernel, named)


class _Binary:
    """Triton's compiled kernel, for a caller that keeps it. It takes again a grid that we fixed."""

    def __init__(
        self, binary: Any, launch: Callable[..., Any], kernel: Any, named: dict[str, Any]
    ) -> None:
        self._binary, self._launch, self._names = binary, launch, kernel.arg_names
        self._variables = [param.name for param in kernel.params if not param.is_constexpr]
        self._constants = {name: named[name] for name in named.keys() - self._variables}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._binary, name)

    def __getitem__(self, grid: Any) -> Any:
        def launch(*args: Any, stream: Any = None) -> None:
            if stream is not None:  # we can launch only on the current one
                return self._binary[grid](*args, stream=stream)
            # Triton 3.2 leaves the constants out of a binary's arguments.
            names = self._names if len(args) == len(self._names) else self._variables
            self._launch(grid=grid, **self._constants | dict(zip(names, args, strict=True)))

        return self._binary[grid] if 0 < math.prod(grid) <= ASCEND_GRID_LIMIT else launch


def _defaults(kernel: Any) -> dict[str, Any]:
    return dict(zip(kernel.arg_names[::-1], (kernel.fn.__defaults__ or ())[::-1], strict=False))
