"""The one way that our kernels are launched, and the rules that they all keep.

- The grid is never empty and never larger than the device's cores: programs stride over the work.
- Sizes that change from step to step are not specialised on, so a batch never recompiles.
- Ascend reads every lane of a gather, and writes back every lane of a store whose mask depends on
  data. So a mask is only ever a bound, and an idle lane is aimed at an address that is safe.
- A core's scalar reads may not see its own vector writes, so no kernel reads what it has written.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import triton

from ascend_patches import runtime
from ascend_patches.errors import KernelError, summarise

if TYPE_CHECKING:
    from torch import device as Device


@functools.cache
def _cores_of(device: Device) -> int | None:
    if device.type == "cpu":
        return None
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return properties["num_vectorcore" if device.type == "npu" else "multiprocessor_count"]


def programs_for(device: Device) -> int:
    """How many programs fill the device."""
    tiling = runtime.profile.tiling
    try:
        return (_cores_of(device) or tiling.cores) * tiling.programs_per_core
    except Exception as error:
        raise KernelError(f"Triton's driver does not answer ({summarise(error)})") from error


def launch(kernel: Any, programs: int, *arguments: Any, warps: int = 4) -> None:
    # Warps mean nothing to triton-ascend, which prints a warning at the option.
    options = {"num_warps": warps} if arguments[0].device.type == "cuda" else {}
    try:
        kernel.run(*arguments, grid=(programs,), warmup=False, **options)
    except Exception as error:
        # Triton compiles before it starts a kernel, so no tensor has changed.
        raise KernelError(f"{kernel.fn.__name__} does not launch ({summarise(error)})") from error
