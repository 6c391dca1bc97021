"""Brings this process to where a worker is just before it loads a model, in a worker's order."""

import functools
import importlib
import os
import pkgutil
import sys
from contextlib import ExitStack
from typing import Any

import torch

from ascend_patches.patching import process

_open_contexts = ExitStack()


@functools.cache
def start() -> torch.device:
    if not process.has_accelerator():
        # With no driver, vLLM keeps Triton only if this is set and empty.
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.platforms import current_platform

    current_platform.pre_register_and_update()
    if is_ascend():
        importlib.import_module("torch_npu").npu.set_device(0)
        # A platform answers any unknown name with None, so ask its class.
        if hasattr(type(current_platform), "register_triton_kernel_overrides"):
            current_platform.register_triton_kernel_overrides()
        importlib.import_module("vllm_ascend.utils").adapt_patch()
        importlib.import_module("vllm_ascend.ops")
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    config.compilation_config.custom_ops = ["all"]
    if is_ascend():
        importlib.import_module("vllm_ascend.utils").register_ascend_customop()
    _open_contexts.enter_context(set_current_vllm_config(config))
    if is_ascend():
        importlib.import_module("vllm_ascend.ascend_config").init_ascend_config(config)
        _set_up_the_chip()
    return torch.zeros(0, device=current_platform.device_type or "cpu").device


def _set_up_the_chip() -> None:
    if is_310p():
        # As its worker does: no compile for each new shape, and no question to Triton's driver.
        importlib.import_module("torch_npu").npu.set_compile_mode(jit_compile=False)
    else:
        from vllm_ascend.ops.triton.triton_utils import init_device_properties_triton

        init_device_properties_triton()


def is_ascend() -> bool:
    platform = getattr(sys.modules.get("vllm.platforms"), "current_platform", None)
    return getattr(platform, "device_type", None) == "npu"


def is_310p() -> bool:
    """Ask vllm-ascend, which picks its classes by this, and answers with our patches off too."""
    return (
        is_ascend() and pkgutil.resolve_name("vllm_ascend._build_info:__device_type__") == "_310P"
    )


def class_in_use(plain: str, on_ascend: str | None, on_310p: str | None) -> Any:
    """Pick the class or function that a worker would. An older vllm-ascend overrides fewer."""
    for symbol in filter(
        None, (on_310p if is_310p() else None, on_ascend if is_ascend() else None)
    ):
        module, _, name = symbol.partition(":")
        try:
            if hasattr(importlib.import_module(module), name):
                return pkgutil.resolve_name(symbol)
        except ModuleNotFoundError as error:
            if not module.startswith(str(error.name)):
                raise
    return pkgutil.resolve_name(plain)
