"""Let code ask for ``npu`` tensors and pinned memory, and give it plain CPU tensors."""

import torch
from torch.overrides import TorchFunctionMode

from ascend_patches_testbed.npu.generators import ChipGenerator


def _on_cpu(value):
    if isinstance(value, str) and value.partition(":")[0] == "npu":
        return "cpu"
    return value


class _KeepOnCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.pin_memory:
            return args[0].clone()
        if func is torch.device or func is torch.Tensor.to:
            args = tuple(map(_on_cpu, args))
        if func is torch.Tensor.to and kwargs.get("non_blocking"):
            kwargs["copy"] = True  # a transfer, whose source the next step may overwrite
        for key in kwargs.keys() & {"device", "type"}:
            # A bare number is the index of a chip.
            kwargs[key] = "cpu" if isinstance(kwargs[key], int) else _on_cpu(kwargs[key])
        kwargs.pop("pin_memory", None)
        if isinstance(kwargs.get("generator"), ChipGenerator):
            kwargs["generator"].begin_draw()
        return func(*args, **kwargs)


def keep_on_cpu():
    """Holds for the calling thread, for good."""
    # Naming the back end "npu", as torch_npu does, would make torch look for its C++ hooks.
    _KeepOnCpu().__enter__()
    torch.Tensor.npu = lambda self, device=None, non_blocking=False: self.to("npu", copy=True)
    torch.Tensor.record_stream = _record_stream
    _run_custom_operators_on_cpu()


def _record_stream(tensor, stream):
    vars(tensor.untyped_storage()).setdefault("recorded_streams", set()).add(stream)


def _run_custom_operators_on_cpu():
    register = torch.library.Library.impl

    def impl(library, op_name, fn, dispatch_key="", **kwargs):
        if dispatch_key == "PrivateUse1" and library.ns == "vllm":
            dispatch_key = "CPU"
        return register(library, op_name, fn, dispatch_key, **kwargs)

    torch.library.Library.impl = impl
