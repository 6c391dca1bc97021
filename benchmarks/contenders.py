"""A contender is a process that has imported one installed release, as a worker would.

vllm-ascend and our patches both change vLLM's modules for good, so no two share a process.
A new process imports this file before it has its settings: keep the imports here light.
"""

import atexit
import gc
import importlib
import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

# It has one folder for each release, which tox's `bench` installs, and the text and the logits.
FOLDER = Path(__file__).parent.parent / ".peers"
# The newest release of vllm-ascend that has a wheel with that runner.
RELEASES = {"v1": "0.26", "v2": "0.35"}
PEERS = ("vllm", "vllm-ascend")
_SECONDS_OF_A_HANG, _MOST_STARTS = {"cuda": 90, "cpu": 900}, 3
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
        return _process_of(self).pool.submit(function, *arguments)

    def ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Wait for the answer. A process that hangs, dies or loses its device is replaced."""
        process = _process_of(self)
        pid = process.pid.result()
        try:
            return self.submit(function, *arguments).result(_SECONDS_OF_A_HANG[self.device])
        except Exception:
            try:
                self.submit(_use_device, self.device).result(5)
            except Exception as trouble:
                if not isinstance(trouble, BrokenExecutor):  # which has ended already
                    os.kill(pid, signal.SIGKILL)
                if process.starts < _MOST_STARTS:
                    _processes[self] = _start(self, process.starts + 1)
            raise


class _Process(NamedTuple):
    pool: ProcessPoolExecutor
    pid: "Future[int]"
    starts: int


_processes: dict[Contender, _Process] = {}


def _process_of(contender: Contender) -> _Process:
    if contender not in _processes:
        _processes[contender] = _start(contender, 1)
    return _processes[contender]


def _start(contender: Contender, starts: int) -> _Process:
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_quietly, contender)
    return _Process(pool, pool.submit(os.getpid), starts)


def _start_quietly(who: str, release: str, device: str) -> None:
    logging.disable(logging.WARNING)  # the results share the terminal
    start(who, release, device)
    atexit.register(os._exit, 0)  # tearing torch and vLLM down takes seconds


def _use_device(device: str) -> None:
    sys.modules["torch"].ones(1, device=device).item()


def start(who: str, release: str, device: str) -> None:
    """Make this process a contender. Call it before vLLM, Triton or our package is imported."""
    from ascend_patches_testbed import environment, npu
    from ascend_patches_testbed.npu.modules import provide

    sys.path.insert(0, str(FOLDER / release))
    # Strict, so that a kernel that does not compile cannot be timed as if it had.
    os.environ.update(environment("v1"), ASCEND_PATCHES_STRICT="1", VLLM_LOGGING_LEVEL="ERROR")
    os.environ.update(_SETTINGS[who], OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    if device == "cuda":
        from benchmarks import gpu

        gpu.install(as_npu=who != "vllm")
    elif who == "vllm":
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")
        provide("vllm._C_stable_libtorch")  # vLLM imports it wherever there is a GPU
        # Its top-k kernel does not run in the interpreter, so it sorts.
        importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler").HAS_TRITON = False
    else:
        npu.install("910b")
    _start_worker(who, release, device)


def _start_worker(who: str, release: str, device: str) -> None:
    import torch
    import vllm

    import ascend_patches
    from ascend_patches.core import runtime
    from ascend_patches.core.profiles import PROFILES
    from ascend_patches.core.registry import loader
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
        runtime.pass_over(patch.operation for patch in loader.load() if patch.operation)
