"""The runners that this machine has, and vllm-ascend's V1 runner without a model."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch

from ascend_patches.core import gates
from ascend_patches.core.registry import loader
from ascend_patches.harness import worker
from ascend_patches.harness.replacing import replaced
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.harness.v2 import V2Driver, v2_driver
from ascend_patches.patching import process

Make = Callable[[list[Request], int, torch.device], V1Driver | V2Driver]


class _Reached(BaseException):
    """Ends a runner's step early. Our wrappers would log an Exception as an error."""


def holds(condition: str) -> bool:
    """Ask one of the registry's named conditions of this machine."""
    facts = process.manager().facts
    assert facts is not None
    return gates.holds(loader.condition(condition), facts)


def drivers_in_use(v2_when: str) -> dict[str, Make]:
    """By the runner's name. V2 has what the caller checks only where that condition holds."""
    has_v2 = holds("310p_v2_has_options" if worker.is_310p() else v2_when)
    drivers: dict[str, Make] = {"V1": V1Driver} if holds("v1_exists") else {}
    return drivers | ({"V2": v2_driver} if has_v2 and not holds("v1_is_forced") else {})


def runner_with(**attributes: Any) -> Any:
    """A real runner. What it is not given is None."""
    from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

    runner: Any = object.__new__(type("Bare", (NPUModelRunner,), {"__getattr__": lambda *_: None}))
    vars(runner).update(attributes)
    return runner


def bare_runner(driver: V1Driver, logprobs_mode: str = "raw_logprobs") -> Any:
    """A real runner around the driver's batch and samplers."""
    runner = runner_with(input_batch=driver.batch, device=driver.device)
    runner.sampler, runner.rejection_sampler = driver.sampler, driver.rejection_sampler
    runner.requests = {state.req_id: state for state in driver.states}
    runner.model_config = SimpleNamespace(logprobs_mode=logprobs_mode)
    runner.max_model_len = driver.max_length
    return runner


def on_one_stage() -> AbstractContextManager[Any]:
    """Replace the pipeline's process group, which only a started engine has."""
    from vllm.distributed import parallel_state

    return replaced(parallel_state, "_PP", SimpleNamespace(world_size=1))


def runner_sample(runner: Any, driver: V1Driver, logits: torch.Tensor) -> Any:
    with on_one_stage():
        return runner._sample(logits, driver.spec_metadata)


def sample_tokens_until(method: str, runner: Any, grammar: Any, **state: Any) -> tuple[Any, ...]:
    """Run the step that follows the model's `state` as far as `method`, and give its arguments."""
    from vllm_ascend.worker.model_runner_v1 import ExecuteModelState

    def stop(*arguments: Any, **_: Any) -> None:
        raise _Reached(*arguments)

    setattr(runner, method, stop)
    known = dict.fromkeys(ExecuteModelState._fields) | state
    runner.execute_model_state = ExecuteModelState(**known)
    try:
        with on_one_stage():
            runner.sample_tokens(grammar)
    except _Reached as reached:
        return reached.args
    raise AssertionError(f"the runner never called {method}")
