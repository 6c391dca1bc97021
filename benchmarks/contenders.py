"""A contender is a process that has imported one installed release, as a worker would.

vllm-ascend and our patches both change vLLM's modules for good, so no two share a process.
A new process imports this file before it has its settings: keep the imports here light.
"""

import atexit
import functools
import gc
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

# It has one folder for each release, which tox's `bench` installs, and the text and the logits.
FOLDER = Path(__file__).parent.parent / ".peers"
# The newest release of vllm-ascend that has a wheel with that runner.
RELEASES = {"v1": "0.26", "v2": "0.35"}
PEERS = ("vllm", "vllm-ascend")
_SETTINGS: dict[str, dict[str, str]] = {
    "vllm": {"ASCEND_PATCHES": "0", "VLLM_PLUGINS": "", "VLLM_USE_FLASHINFER_SAMPLER": "0"},
    "vllm-ascend": {"ASCEND_PATCHES": "0"},
    # The rest are vllm-ascend with our patches.
    "kernels": {},
    "torch": {},
    # The fast step would pass by the code that these fix.
    "fixes": {"ASCEND_PATCH_V1_STEP": "0", "ASCEND_PATCH_V2_STEP": "0"},
}


class Contender(NamedTuple):
    who: str
    release: str
    device: str  # cuda or cpu

    def submit(self, function: Callable[..., Any], *arguments: Any) -> "Future[Any]":
        return _process_of(self).submit(function, *arguments)


@functools.cache
def _process_of(contender: Contender) -> ProcessPoolExecutor:
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start, contender)
    atexit.register(process.shutdown)
    return process


def start(who: str, release: str, device: str) -> None:
    """Make this process a contender. Call it before vLLM, Triton or our package is imported."""
    from ascend_patches_testbed import environment, npu
    from ascend_patches_testbed.npu.modules import provide

    sys.path.insert(0, str(FOLDER / release))
    # Strict, so that a kernel that does not compile cannot be timed as if it had.
    os.environ.update(environment("v1"), ASCEND_PATCHES_STRICT="1", VLLM_LOGGING_LEVEL="ERROR")
    os.environ.update(_SETTINGS[who], OMP_NUM_THREADS="1")
    if device == "cuda":
        from benchmarks import gpu

        gpu.install(as_npu=who != "vllm")
    elif who == "vllm":
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")
        provide("vllm._C_stable_libtorch")  # vLLM imports it wherever there is a GPU
    else:
        npu.install("910b")
    _start_worker(who, release, device)


def _start_worker(who: str, release: str, device: str) -> None:
    import torch
    import vllm

    import ascend_patches
    from ascend_patches.core import runtime
    from ascend_patches.core.profiles import PROFILES
    from ascend_patches.harness import host_memory, worker
    from benchmarks import gpu

    if not vllm.__version__.startswith(f"{release}."):
        raise RuntimeError(f"{FOLDER / release} has no vLLM. Run `scripts/tox -e bench`.")
    with gpu.npu_names():
        worker.start()
        ascend_patches.status()
    host_memory.unpinned(torch.device(device)).__enter__()
    gc.freeze()  # as a worker does, so that no collection walks through all of vLLM
    # The patches were chosen for a 910B. Their kernels are tiled for the device that runs them.
    profile = "cpu" if (who, device) == ("torch", "cpu") else "cuda"
    runtime.configure(PROFILES[profile], strict_mode=True, audit=runtime.audit_share)
    if who == "torch":
        runtime.pass_over({"step", "v1_penalties", "v2_penalties"})
