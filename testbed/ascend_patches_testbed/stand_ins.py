"""Puts torch code, or nothing, where vLLM's CPU worker expects a device or a compiled operator."""

import contextlib
import sys
from typing import Any

import torch
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.sample.ops import topk_topp_sampler

from ascend_patches_testbed import attention


def install() -> None:
    _supply_compiled_operators()
    _supply_streams()
    _keep_v1_runner_like_a_gpus()
    _sort_for_top_k()


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _supply_compiled_operators() -> None:
    # The module that holds the operators differs between releases; the back end's alias does not.
    cpu_attn.ops.cpu_attn_reshape_and_cache = attention.write_cache
    cpu_attn.ops.cpu_attention_with_kv_cache = attention.attend
    cpu_attn.ops.cpu_attn_get_scheduler_metadata = _nothing
    torch.ops._C.init_cpu_memory_env = _nothing
    # The layer looks this name up when it is built, but never calls it with custom ops off.
    torch.ops._C.silu_and_mul = None


def _supply_streams() -> None:
    """Async scheduling copies its results on a side stream. On a CPU a copy is done at once."""
    torch.cuda.stream = contextlib.nullcontext


def _keep_v1_runner_like_a_gpus() -> None:
    runner = sys.modules.get("vllm.v1.worker.cpu_model_runner")
    if runner is None:  # the worker imports it in every release that has one
        return
    # This would swap the rejection sampler's Triton kernels for C++ that the CUDA wheel lacks.
    runner.CPUModelRunner._postprocess_triton = _nothing
    # This would hand out dummy streams that, unlike the worker's own, cannot be waited on.
    vars(runner)["_torch_cuda_wrapper"] = contextlib.nullcontext


def _sort_for_top_k() -> None:
    """Take vLLM's own torch path for top-k and top-p: their kernel fails in the interpreter."""

    def by_sorting(
        logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None, **_: Any
    ) -> torch.Tensor:
        return topk_topp_sampler.apply_top_k_top_p_pytorch(logits, k, p)

    topk_topp_sampler.apply_top_k_top_p_triton = by_sorting
