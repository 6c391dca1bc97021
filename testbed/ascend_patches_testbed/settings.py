"""The environment and the engine arguments of the testbed. Imports neither torch nor vLLM."""

import os
import tempfile
from pathlib import Path
from typing import Any, Literal

Runner = Literal["v1", "v2"]

# vllm-ascend's other plugins move weights and caches between hosts, or write to the home folder.
_PLUGINS = ["ascend", "ascend_model"]


def environment(runner: Runner, patches: bool = True) -> dict[str, str]:
    """Without `patches`, vLLM does not load ascend_patches at all."""
    if runner not in ("v1", "v2"):
        raise ValueError(f"runner is {runner!r}; use 'v1' or 'v2'")
    return {
        "VLLM_USE_V2_MODEL_RUNNER": "1" if runner == "v2" else "0",
        "VLLM_PLUGINS": ",".join([*_PLUGINS, "ascend_patches"] if patches else _PLUGINS),
        # A dependency of vLLM's CUDA wheel would start a compiler at each import.
        "HUMMING_DISABLE_PARALLEL_BUILD": "1",
        # Everything runs on this host: talk over loopback, and report to no one.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
    }


def engine_arguments(**overrides: Any) -> dict[str, Any]:
    """Keyword arguments for `vllm.LLM`; each is also an option of `vllm serve`."""
    additional = {
        # It would pin this machine's CPUs and interrupts to chips that are not there.
        "enable_cpu_binding": False,
        "ascend_log_path": str(Path(tempfile.gettempdir(), f"ascend-testbed-{os.getuid()}")),
        **overrides.pop("additional_config", {}),
    }
    return {
        "enforce_eager": True,
        # The 310P has no bfloat16, and Triton's interpreter cannot compute in it.
        "dtype": "float16",
        # vLLM's warm-up fills a batch of the largest size.
        "max_model_len": 256,
        "max_num_batched_tokens": 256,
        "max_num_seqs": 8,
        "num_gpu_blocks_override": 32,
        "additional_config": additional,
        "use_tqdm_on_load": False,
        **overrides,
    }
