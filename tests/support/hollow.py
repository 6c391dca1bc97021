"""Run a step at production size in moments, by leaving out the arithmetic on large tensors.

    with hollow_tensors(wider_than=100_000), launch_rules(run=False) as launches:
        batch.step(torch.empty(8192, 151_936))

Shapes, strides and dtypes are the real ones, and so is all work on small tensors. An operation
that touches a large one gives zeros, as does `empty`, which stands for a skipped kernel's output.
Large tensors lie on pages that nobody has written, so they take no memory.
"""

import mmap

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

_MAP_NORESERVE = 0x4000
_MANY_ELEMENTS = 1 << 24
_NEED_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def hollow_tensors(wider_than):
    return _Hollow(wider_than)


class _Hollow(TorchDispatchMode):
    def __init__(self, wider_than):
        super().__init__()
        self._wider_than = wider_than

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not func.is_view and self._is_large(args, kwargs):
            if func._schema.is_mutable:
                return kwargs.get("out", args[0])
            if func is torch.ops.aten.index.Tensor or not _NEED_VALUES & set(func.tags):
                shape_args, shape_kwargs = tree_map(_on_meta, (args, kwargs))
                return tree_map(_zeros_like, func(*shape_args, **shape_kwargs))
        result = func(*args, **kwargs)
        return result.zero_() if "empty" in func.__name__ else result

    def _is_large(self, args, kwargs):
        shapes = [leaf.shape for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        # A factory is given its shape as a list.
        shapes += [torch.Size(arg) for arg in args if _is_shape(arg)]
        return any(
            max(shape, default=0) > self._wider_than or shape.numel() > _MANY_ELEMENTS
            for shape in shapes
        )


def _is_shape(value):
    return isinstance(value, list) and all(isinstance(size, int) for size in value)


def _on_meta(value):
    if torch.is_tensor(value):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _zeros_like(shaped):
    if not torch.is_tensor(shaped):
        return shaped
    size = max(shaped.untyped_storage().nbytes(), 8)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=shaped.dtype).set_(storage, 0, shaped.shape, shaped.stride())
