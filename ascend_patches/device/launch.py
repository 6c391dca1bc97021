"""The one way that our kernels are launched, and the rules that they all keep.

- The grid is never empty and never larger than the device's cores: programs stride over the work.
- Sizes that change from step to step are not specialised on, so a batch never recompiles.
- Ascend reads every lane of a gather, and writes back every lane of a store whose mask depends on
  data. So a mask is only ever a bound, and an idle lane is aimed at an address that is safe.
- A core's scalar reads may not see its own vector writes, so no kernel reads what it has written.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import triton

from ascend_patches.core import runtime
from ascend_patches.errors import KernelError, summarise

if TYPE_CHECKING:
    from torch import device as Device


@functools.cache
def _cores_of(device: Device) -> int | None:
    if device.type == "cpu":
        return None
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return properties["num_vectorcore" if device.type == "npu" else "multiprocessor_count"]


def programs_for(device: Device, warps: int = 4) -> int:
    """How many programs fill the device."""
    tiling = runtime.profile.tiling
    try:
        return (_cores_of(device) or tiling.cores) * max(tiling.warps_per_core // warps, 1)
    except Exception as error:
        raise KernelError(f"Triton's driver does not answer ({summarise(error)})") from error


class Launcher:
    """A kernel with the trailing arguments that never change, its constants last.

    Triton's own look-up of a binary costs more than these kernels take to run, so it is made only
    once for each form of the leading arguments. The first of those is a tensor on the device.
    """

    def __init__(self, kernel: Any, *fixed: Any, **gpu_options: int) -> None:
        self._kernel, self._fixed, self._gpu_options = kernel, fixed, gpu_options
        self._starters: dict[tuple[Any, ...], Callable[..., None]] = {}
        self._indices: tuple[Collection[int], ...] = ([], [], [])

    def __call__(self, programs: int, *leading: Any) -> None:
        try:
            if starter := self._starters.get(self._form_of(leading)):
                starter(programs, leading)
                return
            binary = self._through_triton(programs, leading)
        except Exception as error:
            # Triton compiles before it starts a kernel, so no tensor has changed.
            name = self._kernel.fn.__name__
            raise KernelError(f"{name} does not launch ({summarise(error)})") from error
        # The kernel has run, so no error may lead to a second run. Triton's own way still serves.
        if binary is not None:  # the interpreter has none
            with suppress(Exception):
                self._keep_starter(binary, leading)

    def _form_of(self, leading: tuple[Any, ...]) -> tuple[Any, ...]:
        """All that Triton may compile apart. Plain loops are the fastest way to so short a key."""
        tensors, aligned, scalars = self._indices
        form = [leading[0].get_device()]
        for index in tensors:
            form.append(leading[index].dtype)
        for index in aligned:
            form.append(leading[index].data_ptr() % 16)
        for index in scalars:
            form.append(leading[index])
        return tuple(form)

    def _through_triton(self, programs: int, leading: tuple[Any, ...]) -> Any:
        # triton-ascend refuses these options, or prints a warning at them.
        options = self._gpu_options if leading[0].device.type == "cuda" else {}
        return self._kernel.run(*leading, *self._fixed, grid=(programs,), warmup=False, **options)

    def _keep_starter(self, binary: Any, leading: tuple[Any, ...]) -> None:
        device, arguments = leading[0].device, (*leading, *self._fixed)
        tensors = [index for index, value in enumerate(leading) if hasattr(value, "data_ptr")]
        params = self._kernel.params[: len(leading)]
        specialised = {param.num for param in params if not param.do_not_specialize}
        self._indices = (tensors, specialised & set(tensors), specialised - set(tensors))
        # Triton 3.2 leaves the constants out of a binary's signature.
        count, index = len(binary.src.signature), device.index
        fixed = arguments[len(leading) : count]
        run, stream_of = binary.run, triton.runtime.driver.active.get_current_stream
        # After the binary come a profiler's metadata and its two hooks.
        handles = (binary.function, binary.packed_metadata, None, None, None)

        def start(programs: int, leading: tuple[Any, ...]) -> None:
            run(programs, 1, 1, stream_of(index), *handles, *leading[:count], *fixed)

        self._starters[self._form_of(leading)] = start


_launchers: dict[int, Launcher] = {}


def launch(kernel: Any, programs: int, *arguments: Any, warps: int = 4) -> None:
    """Launch a kernel that has no arguments worth fixing."""
    if id(kernel) not in _launchers:
        _launchers[id(kernel)] = Launcher(kernel, num_warps=warps)
    _launchers[id(kernel)](programs, *arguments)
