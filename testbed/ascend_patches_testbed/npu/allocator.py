"""Find memory that the chip's caching allocator could hand out while it is still being read.

    with early_reuses() as found:
        sample()
        sample()
    assert not found

The allocator returns a freed block to the pool of the stream that allocated it, at once, unless
`record_stream` named another. So that stream must wait for the other's use before it allocates.
"""

import weakref
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ascend_patches_testbed.npu.streams import current_stream


def _storages(values):
    return [value.untyped_storage() for value in tree_leaves(values) if torch.is_tensor(value)]


class _Watch(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.found = []
        self._freed = []  # (owner, user, the user's tick, what it did)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.untyped_storage:
            return result
        stream = current_stream()
        inputs = _storages((args, kwargs))
        for storage in inputs:
            vars(storage).get("uses", {})[stream] = stream.tick(), func.__name__
        for storage in _storages(result):
            if not any(storage is known for known in inputs):
                self._allocate(storage, stream)
        return result

    def _allocate(self, storage, stream):
        for owner, user, tick, operation in self._freed:
            if owner is stream and stream.seen[user] < tick:
                self.found.append(operation)
        self._freed = [block for block in self._freed if block[0] is not stream]
        storage.uses, storage.recorded_streams = {}, set()
        weakref.finalize(storage, self._free, stream, storage.uses, storage.recorded_streams)

    def _free(self, owner, uses, recorded):
        for user in uses.keys() - recorded - {owner}:
            self._freed.append((owner, user, *uses[user]))


@contextmanager
def early_reuses():
    """Yield a list that gains the name of each operation whose input could be overwritten."""
    with _Watch() as watch:
        yield watch.found
