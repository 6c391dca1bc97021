"""Gives a GPU what an Ascend host has: the testbed's `torch_npu`, on CUDA, and Ascend's Triton."""

import functools
import importlib
import pkgutil
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
import wrapt
from ascend_patches_testbed.npu import CHIPS, packages
from ascend_patches_testbed.npu.modules import needs_a_chip, provide, provide_version
from torch.overrides import TorchFunctionMode
from triton.language.extra.cuda import libdevice
from triton.language.semantic import TritonSemantic

_STREAMS = ("Stream", "Event", "stream", "current_stream", "default_stream", "synchronize")
# An NPU's core runs one program at a time. A GPU's needs many to be busy.
_PROGRAMS_A_CORE = 16
_BLOCK = 8192  # as in vLLM's kernels
# V2 makes one of these when a join outgrows the last. A join is timed, so is outside `npu_names`.
_GROWING = {
    "vllm_ascend.patch.worker.patch_uva": "UvaBufferWrapper",
    "vllm.v1.worker.gpu.buffer_utils": "NonUvaBuffer",
}
_ASCEND_OPTIONS = ("multibuffer", "has_auto_blockify_blacklist_op")


def install(as_npu: bool) -> None:
    _leave_out_compiled_operators()
    if as_npu:
        _provide_torch_npu()
        _provide_triton_ascend()
        wrapt.register_post_import_hook(_give_a_capability, "vllm_ascend.platform")
        # Ascend's blocks may have any size. A GPU's are powers of two.
        _set_on_import("vllm_ascend.worker.v2.sample.logprob", _LOG_SOFTMAX_VOCAB_BLOCK=_BLOCK)
        wrapt.register_post_import_hook(_retile_temperature, "vllm_ascend.worker.v2.sample.gumbel")
        for module, buffer in _GROWING.items():
            wrapt.register_post_import_hook(functools.partial(_make_on_gpu, buffer), module)
    else:
        # vLLM then keeps V2's tables on the device, as vllm-ascend does.
        _set_on_import("vllm.v1.worker.gpu.buffer_utils", is_uva_available=lambda: False)


class _NpuIsCuda(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def on_gpu(value: Any) -> Any:
            return value.replace("npu", "cuda") if isinstance(value, str) else value

        return func(*map(on_gpu, args), **{k: on_gpu(v) for k, v in (kwargs or {}).items()})


def npu_names() -> AbstractContextManager[Any]:
    """Inside, `device="npu"` is the GPU. That slows each torch call, so time nothing inside."""
    is_npu = getattr(getattr(torch, "npu", None), "Stream", None) is torch.cuda.Stream
    return _NpuIsCuda() if is_npu else nullcontext()


def _set_on_import(module: str, **names: Any) -> None:
    wrapt.register_post_import_hook(lambda loaded: vars(loaded).update(names), module)


def _make_on_gpu(name: str, module: Any) -> None:
    if kind := getattr(module, name, None):  # an older release has none
        plain = kind.__init__

        @functools.wraps(plain)
        def init(*args: Any, **kwargs: Any) -> None:
            with npu_names():
                plain(*args, **kwargs)

        kind.__init__ = init


def _give_a_capability(platform: Any) -> None:
    """vLLM reads CUDA's once Triton's target is CUDA. An NPU has none, so give the lowest."""
    lowest = pkgutil.resolve_name("vllm.platforms.interface:DeviceCapability")(0, 0)
    platform.NPUPlatform.get_device_capability = staticmethod(lambda device_id=0: lowest)


def _retile_temperature(module: Any) -> None:
    kernel = module._temperature_kernel

    def run(logits: torch.Tensor, *args: Any, **options: Any) -> Any:
        grid = (len(logits), triton.cdiv(logits.shape[1], _BLOCK))
        return triton.JITFunction.run(
            kernel, logits, *args, **options | {"grid": grid, "BLOCK_SIZE": _BLOCK}
        )

    kernel.run = run


def _later(symbol: str) -> Any:
    return lambda *args, **kwargs: pkgutil.resolve_name(symbol)(*args, **kwargs)


def _leave_out_compiled_operators() -> None:
    """An Ascend host builds vLLM without them, and they load with one release of torch only."""
    provide("vllm._C_stable_libtorch")
    in_torch = _later("vllm._custom_ops:apply_repetition_penalties_torch")
    torch.ops._C.apply_repetition_penalties_ = in_torch


def _provide_torch_npu() -> None:
    accelerator, stream, event = dict(vars(torch.accelerator)), torch.Stream, torch.Event
    packages.install(CHIPS["910b"])
    vars(torch.accelerator).update(accelerator)
    vars(torch).update(Stream=stream, Event=event)
    torch_npu = importlib.import_module("torch_npu")
    vars(torch_npu.npu).update({name: getattr(torch.cuda, name) for name in _STREAMS})
    # CANN's operator needs the chip. This is what vllm-ascend calls on a chip without it.
    sort = _later("vllm.v1.sample.ops.topk_topp_sampler:apply_top_k_top_p_pytorch")
    vars(torch_npu).update(npu_top_k_top_p=sort)


@triton.jit
def _get_element(block, index):
    chosen = tl.arange(0, block.shape[0]) == index[0]
    return tl.sum(tl.where(chosen, block, 0).to(tl.float32), axis=0).to(block.dtype)


def _provide_triton_ascend() -> None:
    provide_version("triton-ascend", "3.2.1")
    slices = {name: needs_a_chip(name) for name in ("extract_slice", "insert_slice")}
    provide("triton.language.extra.cann")
    provide("triton.language.extra.cann.extension", get_element=_get_element, **slices)
    provide("triton.language.extra.cann.libdevice", isnan=libdevice.isnan)
    importlib.import_module("triton.language.extra.cann.libdevice")

    @wrapt.patch_function_wrapper(triton.runtime.driver.active.utils, "get_device_properties")
    def with_cores(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        properties = original(*args, **kwargs)
        cores = properties["multiprocessor_count"] * _PROGRAMS_A_CORE
        return properties | {"num_aicore": cores, "num_vectorcore": cores}

    @wrapt.patch_function_wrapper(triton.JITFunction, "_pack_args")  # once for each compile
    def without_ascend_options(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        backend, options, *rest = args
        known = {name: value for name, value in options.items() if name not in _ASCEND_OPTIONS}
        return original(backend, known, *rest)

    @wrapt.patch_function_wrapper(TritonSemantic, "logical_and")
    def of_integers_too(original: Any, semantic: Any, args: Any, kwargs: Any) -> Any:
        return original(*(semantic.cast(side, tl.int1) for side in args))
