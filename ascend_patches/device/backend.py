"""Picks Triton or torch for an operation, and falls back when a kernel does not compile."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from ascend_patches.core import runtime
from ascend_patches.errors import KernelError, PatchError, summarise

Result = TypeVar("Result")


def run(
    operation: str,
    with_triton: Callable[..., Result],
    with_torch: Callable[..., Result],
    *arguments: Any,
) -> Result:
    if runtime.backend_of(operation) == "triton":
        try:
            return with_triton(*arguments)
        except KernelError as error:
            demote(operation, error)
    return with_torch(*arguments)


@functools.cache
def kernels(module: str) -> Any:
    """Import a kernel's module at its first use, so that a 310P never touches Triton."""
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise KernelError(f"its kernel does not import ({summarise(error)})") from error


def demote(operation: str, error: KernelError) -> None:
    cure = (
        "Install the triton-ascend and CANN that vllm-ascend pins; "
        "with no NPU, set TRITON_INTERPRET=1"
    )
    if runtime.strict:
        raise PatchError(f"ASCEND_PATCHES_STRICT stops here: {error}. {cure}.") from error
    runtime.demote(operation, str(error))
    runtime.logger.warning(
        "ascend_patches: %s moves to the torch back end: %s. %s.", operation, error, cure
    )
