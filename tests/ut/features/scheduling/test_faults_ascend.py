"""The scheduler, the engine core and the sampler, with no model."""

import sys
from collections import Counter
from types import ModuleType, SimpleNamespace

import pytest
import torch

from ascend_patches.features.scheduling.check import CHECKS
from ascend_patches.features.scheduling.rig import add, make_scheduler, result_of
from ascend_patches.harness.driver import CPU
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1Driver
from tests.support.patched_host import on_patched_host


def run_check(patch):
    for case in CHECKS[patch].cases(CPU):
        case.run()


@pytest.mark.parametrize(
    "patch",
    [
        pytest.param("length_limit", marks=pytest.mark.vllm_ascend("<0.32")),
        pytest.param("draft_placeholders", marks=pytest.mark.vllm_ascend("<0.21")),
        pytest.param("pause_and_reset", marks=pytest.mark.vllm_ascend("<0.34")),
        pytest.param("batch_jobs", marks=pytest.mark.vllm_ascend(">=0.35")),
        pytest.param("waiting_requests", marks=pytest.mark.vllm_ascend(">=0.18,<0.31")),
    ],
)
def test_the_check_passes_with_its_patch_alone(patch):
    on_patched_host("910b", run_check, patch)
    with pytest.raises(AssertionError, match="got"):
        on_patched_host("910b", run_check, patch, without=[patch])


def draws_after_a_placeholder(triton, count, seeded):
    from vllm_ascend.sample import rejection_sampler

    rejection_sampler.HAS_TRITON = triton
    seeds = range(count) if seeded else [None] * count
    driver = V1Driver([Request(drafts=[-1], temperature=1.0, seed=seed) for seed in seeds], 4)
    logits = torch.tensor([-torch.inf, -torch.inf, -2, 0]).repeat(driver.step_rows, 1)
    return Counter(map(tuple, driver.step(logits).sampled_token_ids.tolist()))


@pytest.mark.vllm_ascend("<0.21")
@pytest.mark.parametrize(
    ("triton", "count", "seeded"), [(False, 200, True), (False, 200, False), (True, 24, True)]
)
def test_a_placeholder_is_rejected_and_any_token_can_replace_it(triton, count, seeded):
    draws = on_patched_host("910b", draws_after_a_placeholder, triton, count, seeded)
    assert set(draws) <= {(2, -1), (3, -1)}
    assert abs(draws[3, -1] - 0.88 * count) < count**0.5


@pytest.mark.vllm_ascend("<0.21")
def test_without_the_patch_a_placeholder_is_accepted():
    without = ["draft_placeholders"]
    draws = on_patched_host("910b", draws_after_a_placeholder, False, 40, True, without=without)
    assert (-1, 3) in draws


def start_with_a_grammar(name):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    sys.modules.setdefault("pandas", ModuleType("pandas"))  # only for a table that is not read here
    scheduler = make_scheduler(scheduler_cls=name, SLO_limits_for_dynamic_batch=-1)
    scheduler.balance_queue = [torch.zeros(1)]
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["a"]))
    request = add(scheduler, "a", 4, sampling_params=params)
    add(scheduler, "b", 4)
    while_compiling = list(scheduler.schedule().num_scheduled_tokens)
    request.structured_output_request.grammar = SimpleNamespace()
    return while_compiling, list(scheduler.schedule().num_scheduled_tokens)


@pytest.mark.vllm_ascend(">=0.18,<0.22")
@pytest.mark.parametrize(
    "name",
    [
        "vllm_ascend.patch.platform.patch_balance_schedule.BalanceScheduler",
        "vllm_ascend.core.scheduler_dynamic_batch.SchedulerDynamicBatch",
    ],
)
def test_a_request_with_a_grammar_starts_under_vllm_ascends_schedulers(name):
    without = ["waiting_requests"]
    assert on_patched_host("910b", start_with_a_grammar, name, without=without) == (["b"], [])
    assert on_patched_host("910b", start_with_a_grammar, name) == (["b"], ["a"])


def step_that_preempts_by_priority():
    """The two fill the cache. Then the later one, which is more urgent, needs another block."""
    sys.modules.setdefault("pandas", ModuleType("pandas"))
    scheduler = make_scheduler(
        length=8192,
        budget=8192,
        policy="priority",
        scheduler_cls="vllm_ascend.core.scheduler_dynamic_batch.SchedulerDynamicBatch",
        SLO_limits_for_dynamic_batch=-1,
    )
    idle = add(scheduler, "idle", 4, priority=1)
    scheduler.update_from_output(step := scheduler.schedule(), result_of(step, 7))
    add(scheduler, "urgent", 62 * 128)
    scheduler.update_from_output(step := scheduler.schedule(), result_of(step, 7))
    step = scheduler.schedule()
    assert idle.status.name == "PREEMPTED"
    return step.num_scheduled_tokens, step.total_num_scheduled_tokens, idle.num_computed_tokens


@pytest.mark.vllm_ascend(">=0.18,<0.20")
def test_the_dynamic_batch_scheduler_does_not_run_a_request_that_it_has_preempted():
    faulty = on_patched_host("910b", step_that_preempts_by_priority, without=["waiting_requests"])
    assert faulty == ({"idle": 1, "urgent": 1}, 2, 1)
    assert on_patched_host("910b", step_that_preempts_by_priority) == ({"urgent": 1}, 1, 0)


def steps_in_each_state():
    from vllm.v1.engine.core import PauseState  # the patch binds once this module has loaded

    sys.modules.setdefault("pandas", ModuleType("pandas"))
    name = "vllm_ascend.core.scheduler_dynamic_batch.SchedulerDynamicBatch"
    scheduler = make_scheduler(scheduler_cls=name, SLO_limits_for_dynamic_batch=-1)
    add(scheduler, "running", 4)
    steps = []
    for state in ("UNPAUSED", "PAUSED_ALL", "PAUSED_NEW", "UNPAUSED"):
        scheduler.set_pause_state(PauseState[state])
        scheduler.update_from_output(step := scheduler.schedule(), result_of(step, 7))
        steps.append(len(step.num_scheduled_tokens))
        if len(steps) == 1:
            add(scheduler, "waiting", 4)
    return steps


@pytest.mark.vllm_ascend(">=0.17,<0.24")
def test_the_dynamic_batch_scheduler_obeys_a_pause():
    assert on_patched_host("910b", steps_in_each_state, without=["pause_and_reset"]) == [1, 2, 2, 2]
    assert on_patched_host("910b", steps_in_each_state) == [1, 0, 1, 2]


def join_a_decode(length):
    """As after a hit in the prefix cache, the request has one token left to compute."""
    scheduler = make_scheduler(length=64, budget=256)
    scheduler.num_spec_tokens = 3
    add(scheduler, "a", 4)
    scheduler.update_from_output(step := scheduler.schedule(), result_of(step, 7))
    add(scheduler, "near", length).num_computed_tokens = length - 1
    step = scheduler.schedule()
    return step.num_scheduled_tokens.get("near"), step.num_spec_tokens_to_schedule


def join_at_each_distance():
    return [join_a_decode(length) for length in range(59, 64)]


@pytest.mark.vllm_ascend(">=0.25,<0.29")
def test_a_request_is_padded_only_where_there_is_room_and_never_waits_for_it():
    faulty = on_patched_host("910b", join_at_each_distance, without=["length_limit"])
    assert [count for count, _ in faulty] == [4, 4, 4, None, None]
    assert on_patched_host("910b", join_at_each_distance) == [(4, 3)] * 2 + [(1, 3)] * 3
