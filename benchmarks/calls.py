"""Sees each device call: a Triton launch, or a torch operator that is no view or allocation."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pkgutil import resolve_name
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ascend_patches.harness.replacing import replaced

Around = Callable[[], AbstractContextManager[Any]]
_LAUNCHERS = {
    "cuda": "triton.backends.nvidia.driver:CudaLauncher",
    "cpu": "triton.runtime.interpreter:GridExecutor",
}
_FREE = ("empty", "record_stream", "_unsafe_view", "is_pinned")


class _Operators(TorchDispatchMode):
    def __init__(self, device: torch.device, around: Around) -> None:
        super().__init__()
        self.device, self.around, self.in_a_launch = device, around, False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        places = (getattr(value, "device", value) for value in tree_leaves((args, kwargs)))
        is_there = any(isinstance(p, torch.device) and p.type == self.device.type for p in places)
        is_free = op.is_view or any(word in op.__name__ for word in _FREE)
        if is_free or self.in_a_launch or not is_there:
            return op(*args, **kwargs)
        with self.around():
            return op(*args, **kwargs)


@contextmanager
def each_inside(around: Around, device: torch.device) -> Iterator[None]:
    """Make each device call inside `around()`. With no GPU, the host's operators count too."""
    launcher, operators = resolve_name(_LAUNCHERS[device.type]), _Operators(device, around)
    plain = launcher.__call__

    def launch(*args: Any, **kwargs: Any) -> Any:
        with replaced(operators, "in_a_launch", True), around():
            return plain(*args, **kwargs)

    # Compiled functions run as written, or torch would compile them again for this mode.
    eager = torch.compiler.set_stance("force_eager")
    with eager, replaced(launcher, "__call__", launch), operators:
        yield
