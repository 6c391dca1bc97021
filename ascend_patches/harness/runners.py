"""The runners that this machine has, and vllm-ascend's V1 runner without a model."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from packaging.version import Version

from ascend_patches.core import gates
from ascend_patches.core.registry import loader
from ascend_patches.harness import worker
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.harness.v2 import V2Driver, v2_driver
from ascend_patches.patching import process

Make = Callable[[list[Request], int, torch.device], V1Driver | V2Driver]


def drivers_in_use(v2_from: str) -> dict[str, Make]:
    """By the runner's name. Before vllm-ascend `v2_from`, V2 lacks what the caller checks."""
    facts = process.manager().facts
    assert facts is not None
    assert facts.vllm_ascend is not None
    release = facts.vllm_ascend
    first_v2 = Version("0.35" if worker.is_310p() else v2_from)
    has_v2 = release >= first_v2 and not gates.holds(loader.condition("v1_is_forced"), facts)
    drivers: dict[str, Make] = {"V1": V1Driver} if release.minor < 34 else {}
    return drivers | ({"V2": v2_driver} if has_v2 else {})


def vllm_release() -> int:
    """The N of 0.N."""
    facts = process.manager().facts
    assert facts is not None
    assert facts.vllm is not None
    return facts.vllm.minor


def bare_runner(driver: V1Driver, logprobs_mode: str = "raw_logprobs") -> Any:
    """A real runner around the driver's batch and samplers. What it was not given is None."""
    from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

    runner: Any = object.__new__(type("Bare", (NPUModelRunner,), {"__getattr__": lambda *_: None}))
    runner.input_batch, runner.device = driver.batch, driver.device
    runner.sampler, runner.rejection_sampler = driver.sampler, driver.rejection_sampler
    runner.requests = {state.req_id: state for state in driver.states}
    runner.model_config = SimpleNamespace(logprobs_mode=logprobs_mode)
    runner.max_model_len = driver.max_length
    return runner


def on_one_stage() -> AbstractContextManager[Any]:
    """Replace the pipeline's process group, which only a started engine has."""
    from vllm.distributed import parallel_state

    return mock.patch.object(parallel_state, "_PP", SimpleNamespace(world_size=1))


def runner_sample(runner: Any, driver: V1Driver, logits: torch.Tensor) -> Any:
    with on_one_stage():
        return runner._sample(logits, driver.spec_metadata)
