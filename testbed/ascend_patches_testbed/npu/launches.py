"""Kernel launches in an engine: refused where the chip refuses them, and quick otherwise."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any

from triton.runtime import interpreter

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
    execute, rebind = interpreter.GridExecutor.__call__, interpreter._patch_lang
    rebound: dict[str, Any] = {}

    # The interpreter rebinds all of `triton.language` at each call of a function such as `tl.sum`.
    def rebind_once(function: Callable[..., Any]) -> Any:
        if function.__module__ not in rebound:
            rebound[function.__module__] = rebind(function)
        return rebound[function.__module__]

    def launch(executor: Any, *args: Any, **options: Any) -> None:
        name = executor.fn.__name__
        named = {key: value for key, value in options.items() if key in executor.arg_names}
        arguments = inspect.getcallargs(executor.fn, *args, **named)
        grid = executor.grid(arguments) if callable(executor.grid) else executor.grid
        if reason := refusal(math.prod(grid), profile) or NOT_COMPILED.get(name):
            raise LaunchError(f"{reason} [{name}, grid {grid}]")
        if name in IN_TORCH:
            IN_TORCH[name](**arguments)
        else:
            rebound.clear()  # a launch undoes the rebinding as it ends
            execute(executor, *args, **options)

    interpreter._patch_lang = rebind_once
    interpreter.GridExecutor.__call__ = launch
    # It works overflow checks out for each integer operation, and then ignores them.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
