"""The engine's own code, up to where it would schedule a step or read a model."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from ascend_patches.features.scheduling.rig import add, make_scheduler, result_of
from ascend_patches.harness.checks import Case, Check, assert_equal
from ascend_patches.harness.replacing import replaced
from ascend_patches.harness.runners import holds


class _Reached(BaseException):
    """Ends the release's function early."""


def _stop(*args: Any) -> None:
    raise _Reached


def _start_a_step(scheduler: Any, queue: Any) -> None:
    from vllm.v1.engine.core import EngineCore

    engine: Any = object.__new__(EngineCore)
    engine.batch_queue, engine.batch_queue_size = queue, len(queue) + 1
    engine.scheduler, scheduler.has_requests = scheduler, _stop
    with suppress(_Reached):
        engine.step_with_batch_queue()


def _held_requests() -> None:
    """An earlier chunk's output has let three requests go. Two have another step under way."""
    requests = {
        name: SimpleNamespace(is_prefill_chunk=name == "middle chunk", next_decode_eligible_step=0)
        for name in ("last chunk", "middle chunk", "done")
    }
    under_way = SimpleNamespace(
        num_scheduled_tokens={"last chunk": 1, "middle chunk": 1, "gone": 1}
    )
    scheduler = SimpleNamespace(vllm_config=None, use_pp=True, requests=requests)
    _start_a_step(scheduler, [(None, under_way, None)])
    held = [name for name, request in requests.items() if request.next_decode_eligible_step]
    assert_equal(held, ["last chunk"])


def _accepted_drafts() -> None:
    """After a prompt of two tokens and the token 3, the drafts 4 and 5 were accepted."""
    from vllm.distributed import parallel_state
    from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

    request = SimpleNamespace(num_prompt_tokens=2, output_token_ids=[3])
    runner: Any = object.__new__(NPUModelRunner)
    runner.speculative_config, runner.use_async_scheduling = True, False
    runner.requests, runner._apply_pp_sampled_tokens_from_scheduler_output = {"a": request}, _stop
    returning = SimpleNamespace(all_token_ids={"a": [1, 2, 3, 4, 5, 6]})
    with replaced(parallel_state, "_PP", SimpleNamespace(is_last_rank=False)), suppress(_Reached):
        runner._update_states(SimpleNamespace(scheduled_cached_reqs=returning))
    assert_equal(request.output_token_ids, [3, 4, 5, 6])


def _missed_step(max_tokens: int, known: list[int]) -> None:
    """Two steps are under way, and the newer had no room for the second request."""
    from vllm import SamplingParams

    scheduler, queue = make_scheduler(async_scheduling=True), deque[Any]()
    add(scheduler, "a", 2)
    request = add(scheduler, "b", 2, sampling_params=SamplingParams(max_tokens=max_tokens))
    for budget in (4, 1):
        scheduler.max_num_scheduled_tokens = budget
        future: Future[Any] = Future()
        future.set_result(result_of(step := scheduler.schedule(), 7))
        queue.appendleft((future, step, future))
    _start_a_step(scheduler, queue)
    assert_equal(list(request.output_token_ids), known)


def _scheduling(stages: int, asked: bool | None, chosen: bool | None) -> None:
    from vllm.config import VllmConfig

    config: Any = object.__new__(VllmConfig)
    config.parallel_config = SimpleNamespace(pipeline_parallel_size=stages)
    config.scheduler_config = SimpleNamespace(async_scheduling=asked)
    config.try_verify_and_update_config = _stop
    with suppress(_Reached):
        config.__post_init__()
    assert_equal(config.scheduler_config.async_scheduling, chosen)


def _cases(device: torch.device) -> Iterator[Case]:
    if holds("stages_hold_requests_back"):
        yield Case("a prompt's last chunk", _held_requests)
        yield Case("accepted draft tokens", _accepted_drafts)
    elif holds("async_stages_lose_tokens") or holds("async_stages_lose_tokens_on_310p"):
        yield Case("stages, by default", partial(_scheduling, 2, None, False))
        yield Case("stages, with async scheduling", partial(_scheduling, 2, True, False))
        yield Case("no stages", partial(_scheduling, 1, None, None))
    else:
        yield Case("a request that has missed a step", partial(_missed_step, 2, [7]))
        yield Case("a request that needs no further step", partial(_missed_step, 1, []))


CHECKS = {"v1_pipeline_chunks": Check(_cases)}
