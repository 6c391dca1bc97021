"""Tells which patches `vllm serve` never calls when its front end is the Rust program."""

import sys

from ascend_patches.core.registry.records import Patch

_IN_PYTHON = (
    "vllm.entrypoints.",
    "vllm.sampling_params",
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.detokenizer",
    "vllm.v1.engine.input_processor",
    "vllm.v1.engine.logprobs",
    "vllm.v1.engine.output_processor",
)


def loss_of(patch: Patch) -> str:
    """Every process of a server has the variable, and the front end cannot report for itself."""
    is_rust = getattr(sys.modules.get("vllm.envs"), "VLLM_USE_RUST_FRONTEND", False)
    in_python = any(target.symbol.module.startswith(_IN_PYTHON) for target in patch.targets)
    if not (is_rust and in_python):
        return ""
    return (
        "vLLM's Rust front end bypasses it, and serves no ascend_patches_* metrics. The engine "
        "still refuses what it cannot serve, but may give the cause only in its log. "
        "Unset VLLM_USE_RUST_FRONTEND"
    )
