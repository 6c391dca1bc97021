"""The environment and the engine arguments of the testbed. Imports neither torch nor vLLM."""

import os
import sys
from typing import Any, Literal

Runner = Literal["v1", "v2"]

_SWITCH = "ASCEND_PATCHES_TESTBED"


def platform_plugin() -> str | None:
    """vLLM's entry point. Being installed is not enough to take over a process."""
    if os.environ.get(_SWITCH) != "1":
        return None
    return "ascend_patches_testbed.platform.TestbedPlatform"


def environment(runner: Runner = "v2") -> dict[str, str]:
    """The variables that an engine's process, and the workers that it spawns, must start with."""
    if runner not in ("v1", "v2"):
        raise ValueError(f"runner is {runner!r}; use 'v1' or 'v2'")
    return {
        _SWITCH: "1",
        "VLLM_USE_V2_MODEL_RUNNER": "1" if runner == "v2" else "0",
        "TRITON_INTERPRET": "1",
        # vLLM accepts a Triton with no driver only while this is set and empty.
        "CUDA_VISIBLE_DEVICES": "",
        "TORCHDYNAMO_DISABLE": "1",
        # Everything runs on this host: talk over loopback, and report to no one.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
    }


def set_environment(runner: Runner = "v2") -> None:
    """Turn the testbed on for this process and its children."""
    for module in ("vllm", "triton"):
        if module in sys.modules:
            raise RuntimeError(
                f"{module} is already imported and has read the environment; "
                "call set_environment() before importing it"
            )
    os.environ.update(environment(runner))


def engine_arguments(**overrides: Any) -> dict[str, Any]:
    """Keyword arguments for `vllm.LLM`; each is also an option of `vllm serve`."""
    return {
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},
        # Half precision is slow on most CPUs, and its ties make greedy tokens depend on the batch.
        "dtype": "float32",
        # The interpreter is slow, and vLLM's warm-up fills a batch of the largest size.
        "max_model_len": 256,
        "max_num_batched_tokens": 256,
        "max_num_seqs": 4,
        "block_size": 32,
        "kv_cache_memory_bytes": 128 << 20,
        **overrides,
    }
