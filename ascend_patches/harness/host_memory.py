"""Lets vLLM's batches be built on a machine with no accelerator, and so no pinned memory."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ascend_patches.harness import worker
from ascend_patches.harness.replacing import replaced


class _Unpinned(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.pin_memory:
            return args[0]
        return func(*args, **{k: v for k, v in (kwargs or {}).items() if k != "pin_memory"})


def unpinned(device: torch.device) -> AbstractContextManager[Any]:
    return _Unpinned() if _lacks_pinned_memory(device) else nullcontext()


def _lacks_pinned_memory(device: torch.device) -> bool:
    """Where vllm-ascend is the platform, host memory is its business."""
    return device.type == "cpu" and not worker.is_ascend()


@contextmanager
def shared_with(device: torch.device) -> Iterator[None]:
    if not _lacks_pinned_memory(device):
        yield
        return
    from vllm.v1.worker.gpu import buffer_utils

    with (
        _Unpinned(),
        replaced(buffer_utils, "is_uva_available", lambda: True),
        replaced(buffer_utils, "get_accelerator_view_from_cpu_tensor", lambda cpu: cpu),
    ):
        yield
