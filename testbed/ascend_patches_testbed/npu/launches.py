"""Kernel launches in an engine: refused where the chip refuses them, and quick otherwise."""

import inspect
import math
from typing import Any

from triton.runtime import interpreter

from ascend_patches_testbed.npu.interpreter import speed_up
from ascend_patches_testbed.npu.model_kernels import IN_TORCH

MAX_PROGRAMS = 65_535

# What users see: from triton-ascend's launcher, from CANN's runtime, and from the compiler.
GRID_TOO_LARGE = "grid should be less than 65536!"
GRID_EMPTY = "KernelLaunch failed because value 0 for parameter coreDim is invalid."
NO_TRITON = "bishengir-compile: for the --target option: Cannot find option named 'Ascend310P3'!"
# Kernels that users have seen Ascend's compiler reject.
NOT_COMPILED = {"_topk_topp_kernel": "MLIRCompilationError: PassManager::run failed"}


class LaunchError(RuntimeError):
    """The chip would not have started this kernel."""


def refusal(programs: int, profile: str) -> str | None:
    if profile == "310p":
        return NO_TRITON
    if programs == 0:
        return GRID_EMPTY
    return GRID_TOO_LARGE if programs > MAX_PROGRAMS else None


def install(profile: str) -> None:
    speed_up()
    execute = interpreter.GridExecutor.__call__

    def launch(executor: Any, *args: Any, **options: Any) -> None:
        name = executor.fn.__name__
        named = {key: value for key, value in options.items() if key in executor.arg_names}
        arguments = inspect.getcallargs(executor.fn, *args, **named)
        grid = executor.grid(arguments) if callable(executor.grid) else executor.grid
        if reason := refusal(math.prod(grid), profile) or NOT_COMPILED.get(name):
            raise LaunchError(f"{reason} [{name}, grid {grid}]")
        if name in IN_TORCH:
            IN_TORCH[name](grid=grid, **arguments)
        else:
            execute(executor, *args, **options)

    interpreter.GridExecutor.__call__ = launch
