"""Workers of several replicas, with no model, end their warm-up and draw."""

import importlib
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ascend_patches.harness.checks import Check, assert_equal, listed
from ascend_patches.harness.replacing import replaced


def _draws(seed: int, replica: int, device: torch.device) -> tuple[float, ...]:
    """From each generator that a sampler uses."""
    from vllm.config import CompilationConfig
    from vllm_ascend.worker import worker as module

    worker: Any = object.__new__(module.NPUWorker)
    worker.vllm_config = SimpleNamespace(
        compilation_config=CompilationConfig(),
        kernel_config=SimpleNamespace(enable_jit_warmup=False),
        parallel_config=SimpleNamespace(data_parallel_rank=0, data_parallel_index=replica),
    )
    worker.model_config = SimpleNamespace(enforce_eager=True, seed=seed)
    worker.cache_config = SimpleNamespace(kv_cache_memory_bytes=0)
    worker.model_runner, worker.local_rank = None, 0
    left_out = [(module, "bind_cpus"), (module, "freeze_gc_heap"), (worker, "_warm_up_atb")]
    with suppress(ModuleNotFoundError):
        kernels = importlib.import_module("vllm_ascend.model_executor.warmup.kernel_warmup")
        left_out.append((kernels, "kernel_warmup"))
    with ExitStack() as stack:
        for owner, name in left_out:
            stack.enter_context(replaced(owner, name, lambda *args, **kwargs: None))
        worker.compile_or_warm_up_model()
    return np.random.rand(), torch.rand(1).item(), torch.rand(1, device=device).item()


def _replicas_differ(device: torch.device) -> None:
    draws = [_draws(seed, replica, device) for seed in (0, 1) for replica in range(3)]
    assert_equal([len(set(each)) for each in zip(*draws, strict=True)], [len(draws)] * 3)


def _ranks_agree(device: torch.device) -> None:
    assert_equal(_draws(7, 1, device), _draws(7, 1, device))


_CASES = {"replicas draw differently": _replicas_differ, "a replica's ranks agree": _ranks_agree}
CHECKS = {"replica_seeds": Check(listed(_CASES))}
