"""The real scheduler and engine core, with no model: a case makes up each step's result."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ascend_patches.features.scheduling.rig import add, make_scheduler, result_of
from ascend_patches.harness.checks import Case, Check, assert_equal
from ascend_patches.harness.request import Request
from ascend_patches.harness.runners import holds
from ascend_patches.harness.v1 import V1Driver


def _embed_whole_length() -> None:
    from vllm import PoolingParams

    scheduler = make_scheduler(length=8, budget=4, runner_type="pooling")
    add(scheduler, "a", 8, sampling_params=None, pooling_params=PoolingParams(task="embed"))
    assert_equal([scheduler.schedule().total_num_scheduled_tokens for _ in range(2)], [4, 4])


def _core(scheduler: Any) -> Any:
    from vllm.v1.engine.core import EngineCore

    core = object.__new__(EngineCore)
    core.scheduler, core.batch_queue = scheduler, deque()
    return core


def _reset(in_flight: bool) -> None:
    core = _core(scheduler := make_scheduler(async_scheduling=True))
    request = add(scheduler, "a", 4)
    future: Future[Any] = Future()
    future.set_result(result_of(step := scheduler.schedule(), 7))
    if in_flight:
        core.batch_queue.append((future, step))
    else:
        scheduler.update_from_output(step, future.result())
    core.reset_prefix_cache(True)
    next_step = scheduler.schedule()
    for future, step in core.batch_queue:
        scheduler.update_from_output(step, future.result())
    scheduler.update_from_output(next_step, result_of(next_step, 8))
    assert_equal(list(request.output_token_ids), [7, 8])


def _wake_in_two_stages() -> None:
    core = _core(make_scheduler())
    core.model_executor = executor = SimpleNamespace(is_sleeping=True)
    executor.wake_up = lambda tags: setattr(executor, "is_sleeping", tags is not None)
    core.pause_scheduler("keep", clear_cache=False)
    core.wake_up(["weights"])
    assert_equal(core.is_scheduler_paused(), True)
    core.wake_up()
    assert_equal(core.is_scheduler_paused(), False)


def _pause_cases(device: torch.device) -> Iterator[Case]:
    yield Case("a reset while a step is under way", partial(_reset, True))
    yield Case("a reset between two steps", partial(_reset, False))
    if holds("engine_can_pause"):
        yield Case("a wake-up in two stages", _wake_in_two_stages)


def _adapters() -> None:
    """The first request misses the second step, since its result is not back yet."""
    from vllm.lora.request import LoRARequest

    scheduler = make_scheduler(max_loras=1)
    add(scheduler, "a", 4, lora_request=LoRARequest("one", 1, "one"))
    scheduler.schedule()
    for name, number in [("b", 2), ("c", 1)]:
        add(scheduler, name, 4, lora_request=LoRARequest(str(number), number, name))
    add(scheduler, "d", 4)
    assert_equal(sorted(scheduler.schedule().num_scheduled_tokens), ["c", "d"])
    assert_equal(scheduler.lora_config.max_loras, 1)


def _reject_placeholders(device: torch.device) -> None:
    """Token 0 is sure in the first request's rows, and the last token in the others'."""
    drafts = [[0, -1, 0], [], [-1]]
    driver = V1Driver([Request(drafts=each, temperature=1.0, seed=0) for each in drafts], 4, device)
    logits = torch.full((driver.step_rows, 4), -100.0)
    logits[:4, 0] = logits[4:, 3] = 0
    assert_equal(driver.sample(logits.to(device)), [[0, 0], [3], [3]])


def _hide_placeholders(device: torch.device) -> None:
    from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

    runner = object.__new__(NPUModelRunner)
    runner.device, runner.pcp_size = device, 1
    runner.arange_np, runner._arange_scratch = np.arange(4), np.arange(4)
    runner.input_ids = SimpleNamespace(gpu=torch.tensor([5, -1, -1], device=device).int())
    metadata = runner._calc_spec_decode_metadata(np.array([2]), np.array([3]), None)
    assert_equal(metadata.draft_token_ids.tolist(), [-1, -1])
    assert_equal(runner.input_ids.gpu.tolist(), [5, 0, 0])


def _placeholder_cases(device: torch.device) -> Iterator[Case]:
    yield Case("the sampler rejects them", partial(_reject_placeholders, device))
    yield Case("the model does not see them", partial(_hide_placeholders, device))


def _many_jobs() -> None:
    name = "vllm_ascend.core.batch_job_aware_scheduler.BatchJobAwareScheduler"
    scheduler = make_scheduler(scheduler_cls=name)
    with suppress(RuntimeError):
        for job in range(21):  # one more than the default of max_jobs
            add(scheduler, f"#job_name[{job}]#", 1)
    assert_equal(len(scheduler.waiting), 21)


CHECKS = {
    "length_limit": Check(lambda _: [Case("an embedding of that length", _embed_whole_length)]),
    "draft_placeholders": Check(_placeholder_cases),
    "pause_and_reset": Check(_pause_cases),
    "waiting_requests": Check(lambda _: [Case("no room for one more adapter", _adapters)]),
    "batch_jobs": Check(lambda _: [Case("one job more than max_jobs", _many_jobs)]),
}
