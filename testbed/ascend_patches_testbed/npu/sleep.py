"""The chip's side of sleep mode, under vllm-ascend's own CaMem allocator.

While a pool is open, each new tensor on the chip is reported to CaMem as one allocation. Memory
that CaMem releases is overwritten with garbage, and stays so unless CaMem copies it back.

All tensors here are on the CPU. A new one counts as the host's if it is pinned, is asked for on
"cpu" by name, has no device at all, or is computed from the host's tensors alone.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves

Handle = tuple[int, int, int, int]  # device, size, address, and the driver's own handle

_report: Callable[[Handle], None]
# The size of each allocation that has memory now, by address.
_mapped: dict[int, int] = {}


def mapped_bytes() -> int:
    return sum(_mapped.values())


def init_module(on_malloc: Callable[[Handle], None], on_free: object) -> None:
    global _report
    _report = on_malloc


def python_create_and_map(device: int, size: int, address: int, handle: int) -> None:
    _mapped[address] = size


def python_unmap_and_release(device: int, size: int, address: int, handle: int) -> None:
    del _mapped[address]
    ctypes.memmove(address, np.random.default_rng(size).bytes(size), size)


def memcpy(destination: int, room: int, source: int, size: int, direction: int) -> None:
    ctypes.memmove(destination, source, size)


EXTENSION = (init_module, python_create_and_map, python_unmap_and_release)


def NPUPluggableAllocator(library: object, malloc: str, free: str) -> SimpleNamespace:
    return SimpleNamespace(_allocator=None)


class MemPool(TorchFunctionMode):
    """As the chip's, it never gives memory back. Unlike the chip's, it never reuses any."""

    _kept: list[torch.UntypedStorage] = []  # noqa: RUF012  CaMem may outlive a pool

    def __init__(self, allocator: object) -> None:
        super().__init__()
        self._addresses: list[int] = []

    def snapshot(self) -> list[dict[str, Any]]:
        blocks = ({"address": at, "state": "active_allocated"} for at in self._addresses)
        return [{**block, "allocated_size": 1, "blocks": [block]} for block in blocks]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = _storages((args, kwargs))
        on_chip = _lands_on_chip(func, args, kwargs, inputs)
        result = func(*args, **kwargs)
        is_a_move = func in (torch.Tensor.to, torch.Tensor.cpu)
        if is_a_move and result is args[0] and on_chip != _is_on_chip(inputs[0]):
            result = result.clone()
        for storage in _storages(result):
            if storage.nbytes() and not any(storage is known for known in inputs):
                # An inner pool sees the call first, and the result last.
                vars(storage)["is_on_chip"] = on_chip
                if on_chip and _open[-1] is self:
                    self._allocate(storage)
        return result

    def _allocate(self, storage: torch.UntypedStorage) -> None:
        address, size = storage.data_ptr(), storage.nbytes()
        if address not in _mapped:
            self._kept.append(storage)
            self._addresses.append(address)
            _mapped[address] = size
            _report((0, size, address, 0))


_open: list[MemPool] = []


@contextmanager
def use_mem_pool(pool: MemPool, device: object = None) -> Iterator[None]:
    _open.append(pool)
    try:
        with pool:
            yield
    finally:
        _open.pop()


ALLOCATOR = (NPUPluggableAllocator, MemPool, use_mem_pool)


def _storages(values: Any) -> list[torch.UntypedStorage]:
    with torch._C.DisableTorchFunction():
        tensors = (value for value in tree_leaves(values) if torch.is_tensor(value))
        return [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]


def _is_on_chip(storage: torch.UntypedStorage) -> bool:
    """Of a tensor from outside the pools, we know only that NumPy's memory cannot be resized."""
    return vars(storage).get("is_on_chip", storage.resizable())


def _lands_on_chip(func: Any, args: Any, kwargs: Any, inputs: list[torch.UntypedStorage]) -> bool:
    if func in (torch.Tensor.cpu, torch.Tensor.pin_memory) or kwargs.get("pin_memory"):
        return False
    places = [kwargs.get("device"), *(args[1:2] if func is torch.Tensor.to else ())]
    for place in places:
        if isinstance(place, str | int | torch.device):
            return not (isinstance(place, str) and place == "cpu")
    return any(map(_is_on_chip, inputs)) if inputs else _device.CURRENT_DEVICE is not None
