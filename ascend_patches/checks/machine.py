"""Brings this process to where a worker is just before it loads a model."""

import functools
import importlib
import os
import pkgutil
from contextlib import ExitStack
from typing import Any

import torch

from ascend_patches import runtime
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
    on_ascend = is_ascend()
    if on_ascend:
        importlib.import_module("torch_npu").npu.set_device(0)
        # A platform answers any unknown name with None, so ask its class.
        if hasattr(type(current_platform), "register_triton_kernel_overrides"):
            current_platform.register_triton_kernel_overrides()
        importlib.import_module("vllm_ascend.utils").adapt_patch()
        importlib.import_module("vllm_ascend.ops")
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    config.compilation_config.custom_ops = ["all"]
    if on_ascend:
        importlib.import_module("vllm_ascend.utils").register_ascend_customop()
    _open_contexts.enter_context(set_current_vllm_config(config))
    if on_ascend:
        importlib.import_module("vllm_ascend.ascend_config").init_ascend_config(config)
        _set_up_the_chip()
    return torch.zeros(0, device=current_platform.device_type or "cpu").device


def _set_up_the_chip() -> None:
    if runtime.profile.name == "310p":
        # As its worker does: no compile for each new shape, and no question to Triton's driver.
        importlib.import_module("torch_npu").npu.set_compile_mode(jit_compile=False)
    else:
        from vllm_ascend.ops.triton.triton_utils import init_device_properties_triton

        init_device_properties_triton()


def is_ascend() -> bool:
    from vllm.platforms import current_platform

    return bool(current_platform.device_type == "npu")


def on_this_chip(name_on_the_310p: str, otherwise: Any) -> Any:
    """Later releases of vllm-ascend give the 310P sampling code of its own."""
    if runtime.profile.name == "310p":
        path = f"vllm_ascend._310p.sample.{name_on_the_310p}"
        try:
            return pkgutil.resolve_name(path)
        except ModuleNotFoundError as error:
            if not path.startswith(str(error.name)):
                raise
    return otherwise


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


def sampling_params(request: Any, **more: Any) -> Any:
    from vllm import SamplingParams

    params = SamplingParams(
        repetition_penalty=request.repetition,
        frequency_penalty=request.frequency,
        presence_penalty=request.presence,
        **more,
    )
    params._bad_words_token_ids = request.bad_words or None  # a tokenizer's job
    return params
