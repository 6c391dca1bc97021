"""Turns this process into an Ascend host on which vllm-ascend can start an engine."""

import importlib.util
import os
import sys
import time

from ascend_patches_testbed import npu
from ascend_patches_testbed.settings import Runner, environment


def start(
    chip: str = "910b", runner: Runner = "v1", *, patches: bool = True, triton: bool | None = None
) -> None:
    """Call it once, before vLLM or Triton is imported. There is no undo.

    `triton` says whether the host has Triton installed. By default only a 310P has none.
    """
    if chip not in npu.CHIPS:
        raise ValueError(f"chip is {chip!r}; use one of {', '.join(npu.CHIPS)}")
    for module in ("vllm", "triton"):
        if module in sys.modules:
            raise RuntimeError(f"{module} is already imported; call start() before importing it")
    if not importlib.util.find_spec("vllm_ascend"):
        raise RuntimeError(
            "vllm-ascend is not installed; add the release that goes with your vLLM, "
            "with `pip install --no-deps vllm-ascend==VERSION`"
        )
    os.environ.update(environment(runner, patches))
    # A forked process inherits the mock. A thread pool does not survive a fork.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    triton = chip != "310p" if triton is None else triton
    npu.install(chip, triton=triton)
    from ascend_patches_testbed.npu import generators

    generators.install()
    if triton:
        from ascend_patches_testbed.npu import launches

        launches.install(chip)
    # vLLM's processes spin as they wait for each other, and here they share a few cores.
    os.sched_yield = lambda: time.sleep(0.002)
    _inspect_models_in_this_process()


def _inspect_models_in_this_process() -> None:
    """vLLM imports a model's class in a new interpreter, which would have no chip."""
    import wrapt

    wrapt.register_post_import_hook(
        lambda registry: setattr(registry, "_run_in_subprocess", lambda function: function()),
        "vllm.model_executor.models.registry",
    )
