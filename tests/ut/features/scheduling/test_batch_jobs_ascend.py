"""vllm-ascend's batch-job scheduler, with no model."""

import pytest

from ascend_patches.features.scheduling.rig import add, make_scheduler, result_of
from tests.e2e.engines import release_is
from tests.support.patched_host import on_patched_host


def scheduler_with(**settings):
    from vllm_ascend.ascend_config import init_ascend_config

    config = init_ascend_config(make_scheduler().vllm_config)
    for name, value in {"max_jobs": 2, "reserve_margin_blocks": 2, **settings}.items():
        setattr(config.scheduler_config.batch_job_sched_config, name, value)
    name = "vllm_ascend.core.batch_job_aware_scheduler.BatchJobAwareScheduler"
    return make_scheduler(length=512, budget=512, scheduler_cls=name)


def leave_free(scheduler, blocks):
    pool = scheduler.kv_cache_manager.block_pool
    pool.get_new_blocks(pool.get_num_free_blocks() - blocks)


def serve_jobs(scheduler, *jobs):
    from vllm import SamplingParams

    for job in jobs:
        add(scheduler, f"#job_name[{job}]#", 4, sampling_params=SamplingParams(stop_token_ids=[7]))
    scheduler.update_from_output(step := scheduler.schedule(), result_of(step, 7))
    assert len(step.num_scheduled_tokens) == len(jobs)


def jobs_in_turn():
    scheduler = scheduler_with()
    for job in "abc":
        serve_jobs(scheduler, job)
    assert list(scheduler._job_decode_estimator.get_stats()) == ["b", "c"]


def jobs_at_once():
    serve_jobs(scheduler_with(), *"abc")


def no_limit():
    serve_jobs(scheduler_with(max_jobs=0), "a")


def an_abort_of_the_next_request():
    from vllm.v1.request import RequestStatus

    leave_free(scheduler := scheduler_with(), 3)
    add(scheduler, "too long for now", 500)
    assert not scheduler.schedule().num_scheduled_tokens
    scheduler.finish_requests("too long for now", RequestStatus.FINISHED_ABORTED)
    serve_jobs(scheduler, "a")


def a_cache_within_the_reserve():
    leave_free(scheduler := scheduler_with(), 2)
    serve_jobs(scheduler, "a")


IN_EVERY_RELEASE = [jobs_in_turn, jobs_at_once, no_limit]
CASES = [*IN_EVERY_RELEASE, an_abort_of_the_next_request, a_cache_within_the_reserve]


def failures(cases):
    found = {}
    for case in cases:
        try:
            case()
        except Exception as error:
            found[case] = repr(error)
    return found


@pytest.mark.vllm_ascend(">=0.25")
def test_no_job_or_abort_stops_the_scheduler():
    cases = CASES if release_is("<0.35") else IN_EVERY_RELEASE
    assert on_patched_host("910b", failures, cases) == {}
    faults = on_patched_host("910b", failures, cases, without=["batch_jobs"])
    assert list(faults) == cases
    assert all("Maximum number of jobs" in faults[case] for case in IN_EVERY_RELEASE)
