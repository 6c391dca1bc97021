"""Keeps our tables through sleep mode, whichever patch has built them.

vllm-ascend puts all that is allocated while the model loads, or while the KV cache is made, into
pools that sleep discards. A trainer then restores the weights, and nothing restores a table of
ours. So we note the tensors that our code makes there, and have the allocator save those too.
"""

import inspect
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_SAVED = "ascend_patches"
# With the tag of the pool that was open.
_ours: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()


@contextmanager
def use_memory_pool(original: Any, self: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    with original(self, *args, **kwargs), _NotingOurs(self.current_tag):
        yield


def sleep(original: Any, self: Any, offload_tags: tuple[str, ...] | str | None = None) -> None:
    tags = self.default_tag if offload_tags is None else offload_tags
    places = [(storage.data_ptr(), tag) for storage, tag in list(_ours.items())]
    # An allocation holds many tensors. One that has another tag than its pool's never sleeps.
    saved = [
        (allocation, allocation.tag)
        for start, allocation in self.pointer_to_data.items()
        if any(
            0 <= at - start < allocation.handle[1] and tag == allocation.tag for at, tag in places
        )
    ]
    for allocation, _ in saved:
        allocation.tag = _SAVED
    try:
        original(self, (tags, _SAVED) if isinstance(tags, str) else (*tags, _SAVED))
    finally:
        # Each wakes with its own tag, and any that was saved is copied back.
        for allocation, tag in saved:
            allocation.tag = tag


class _NotingOurs(TorchFunctionMode):
    def __init__(self, tag: str) -> None:
        super().__init__()
        self._tag = tag

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _caller().startswith("ascend_patches."):
            # A view of the release's tensor is not ours, and may be as large as the model.
            made = _storages(result) - _storages((args, kwargs))
            _ours.update(dict.fromkeys(made, self._tag))
        return result


def _caller() -> str:
    """The module that has called torch."""
    frame = inspect.currentframe()
    while frame:
        module: str = frame.f_globals.get("__name__", "")
        if module != __name__ and module.partition(".")[0] not in ("torch", "torch_npu"):
            return module
        frame = frame.f_back
    return ""


def _storages(values: Any) -> set[torch.UntypedStorage]:
    return {value.untyped_storage() for value in tree_leaves(values) if torch.is_tensor(value)}
