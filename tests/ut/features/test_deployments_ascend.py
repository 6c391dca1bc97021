"""The fixes for data and pipeline parallelism, and the starts that are refused, with no server."""

from types import SimpleNamespace

import pytest

from ascend_patches.features.request_checks import rules
from ascend_patches.patching.process import manager
from tests.support.host import on_host
from tests.support.patched_host import on_patched_host
from tests.ut.features.test_options_ascend import failures

REDUCE = {"enable_reduce_sample": True}
HEAD = {"finegrained_tp_config": {"lmhead_tensor_parallel_size": 2}}


def on(releases, *values):
    return pytest.param(*values, marks=pytest.mark.vllm_ascend(releases))


@pytest.mark.parametrize(
    ("patch_id", "fault"),
    [
        on("==0.26.*", "replica_seeds", "got [2, 2, 2], not [6, 6, 6]"),
        on("==0.26.*", "v1_shared_lm_head", "got [3], not [5, 2]"),
        on("==0.18.*", "v1_pipeline_chunks", "got True, not False"),
        on("==0.23.*", "v1_pipeline_chunks", "got [], not [7]"),
        on(">=0.24,<0.31", "v1_pipeline_chunks", "got [], not"),
        on(">=0.24,<0.31", "v1_pipeline_chunks", "got [3], not [3, 4, 5, 6]"),
        on(">=0.30", "v2_shared_lm_head", "not supported with lmhead TP"),
    ],
)
def test_the_fault_is_there_without_the_patch_and_gone_with_it(patch_id, fault):
    failed, _ = on_patched_host("910b", failures, patch_id, without=[patch_id])
    assert fault in str(failed)
    failed, calls = on_patched_host("910b", failures, patch_id)
    assert failed == {}
    assert calls


def refusals(settings, v2, ranks, stages=1, drafts=None, role=None):
    config = SimpleNamespace(
        additional_config=settings,
        use_v2_model_runner=v2,
        speculative_config=drafts and SimpleNamespace(method=drafts),
        kv_transfer_config=role and SimpleNamespace(kv_role=role),
        parallel_config=SimpleNamespace(tensor_parallel_size=ranks, pipeline_parallel_size=stages),
        scheduler_config=SimpleNamespace(async_scheduling=False),
        model_config=SimpleNamespace(logprobs_mode="raw_logprobs", logits_processors=None),
    )
    return list(rules.in_settings(config))


@pytest.mark.parametrize(
    ("settings", "v2", "ranks", "cure"),
    [
        on("==0.26.*", REDUCE | HEAD, False, 1, "Remove one of them."),
        on("==0.26.*", REDUCE, True, 2, "Remove it, or serve with VLLM_USE_V2_MODEL_RUNNER=0."),
        on("==0.26.*", HEAD, True, 1, "Remove it, or serve with VLLM_USE_V2_MODEL_RUNNER=0."),
        on("==0.26.*", REDUCE, False, 2, None),
        on("==0.26.*", REDUCE, True, 1, None),
        on("==0.26.*", HEAD, False, 1, None),
    ],
)
def test_only_a_start_that_would_go_wrong_is_refused(settings, v2, ranks, cure):
    found = on_patched_host("910b", refusals, settings, v2, ranks)
    assert [each.rpartition(". ")[2] for each in found] == ([cure] if cure else [])


@pytest.mark.parametrize(
    ("stages", "drafts", "role", "is_refused"),
    [
        on("<0.24", 2, "ngram", None, True),
        on("==0.23.*", 2, "ngram", "kv_consumer", True),
        on("==0.23.*", 2, "eagle3", None, False),
        on("==0.23.*", 2, "ngram", "kv_producer", False),
        on("==0.23.*", 1, "ngram", None, False),
        on("==0.23.*", 2, None, None, False),
        on("==0.26.*", 2, "ngram", None, False),
    ],
)
def test_draft_tokens_with_stages_are_refused_where_they_die(stages, drafts, role, is_refused):
    found = on_patched_host("910b", refusals, {}, False, 1, stages, drafts, role)
    assert ["first n-gram draft" in each for each in found] == [True] * is_refused


def async_scheduling_with_stages():
    from vllm.config import ParallelConfig, SchedulerConfig, VllmConfig

    manager.cache_clear()
    manager().start()
    stages = ParallelConfig(pipeline_parallel_size=2, distributed_executor_backend="mp")
    scheduling = SchedulerConfig.default_factory(async_scheduling=True)
    config = VllmConfig(parallel_config=stages, scheduler_config=scheduling)
    return config.scheduler_config.async_scheduling


@pytest.mark.parametrize(
    ("profile", "release", "is_kept"),
    [
        on("==0.23.*", "310p", "0.22.1", False),
        on("==0.23.*", "910b", "0.22.1", True),
        on("==0.23.*", "310p", "0.23.0", True),
    ],
)
def test_the_310p_has_async_stages_only_from_0_23(profile, release, is_kept):
    """No environment has 0.21 or 0.22, so the next release runs under that label."""
    env = {"ASCEND_PATCHES_ONLY": "v1_pipeline_chunks", "ASCEND_PATCHES_VLLM_ASCEND": release}
    assert on_host(profile, async_scheduling_with_stages, env=env) is is_kept
