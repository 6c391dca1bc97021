"""Bring this process to where a vllm-ascend worker is just before it loads a model.

    npu.install("910b")
    start_worker(on_plugins=lambda: importlib.import_module("ascend_patches"))

The steps and their order are the real worker's: the platform and its patches, general plugins,
kernel overrides, the worker's patches and runner, custom layers, vllm-ascend's settings.
"""

import importlib
import importlib.util
from contextlib import ExitStack

_CONTEXTS = ExitStack()  # stay open for the life of the process


def start_worker(on_plugins=None):
    """`on_plugins` is called at the point where vLLM would load its general plugins."""
    from vllm.platforms import current_platform

    assert current_platform.device_name == "npu", "vllm-ascend is not on the path"
    current_platform.pre_register_and_update()
    if on_plugins:
        on_plugins()
    if hasattr(type(current_platform), "register_triton_kernel_overrides"):
        current_platform.register_triton_kernel_overrides()

    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm_ascend import ascend_config, utils

    utils.adapt_patch()
    importlib.import_module("vllm_ascend.ops")
    # Here once, and not in every fork.
    if importlib.util.find_spec("vllm_ascend.worker.model_runner_v1"):
        importlib.import_module("vllm_ascend.worker.model_runner_v1")
    config = _config_without_a_model(VllmConfig, DeviceConfig)
    utils.register_ascend_customop()
    _CONTEXTS.enter_context(set_current_vllm_config(config))
    ascend_config.init_ascend_config(config)
    utils.check_ascend_device_type()
    importlib.import_module("vllm_ascend.ops.triton.triton_utils").init_device_properties_triton()


def _config_without_a_model(vllm_config, device_config):
    config = vllm_config(device_config=device_config("cpu"))
    config.compilation_config.custom_ops = ["all"]
    return config
