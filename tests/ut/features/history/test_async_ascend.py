"""Async scheduling's placeholders, through vllm-ascend's real V1 runner with no model in it.

Logits favour small ids, and a presence penalty rules out each one that the sampler knows was said.
"""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ascend_patches.features.history.check import runner_mid_step
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.patching.process import manager
from tests.support.patched_host import on_patched_host

pytestmark = pytest.mark.vllm_ascend("<0.31")
WITHOUT = ["v1_async_history"]


def runner_with(requests):
    from vllm.distributed import parallel_state

    parallel_state._PP = SimpleNamespace(world_size=1, is_last_rank=True)
    driver = V1Driver(requests, 16)
    return driver, runner_mid_step(driver, [[1]] * len(requests))


def request(drafts=(), **settings):
    return Request([9], [0], list(drafts), **(settings or {"presence_penalty": 2.0}))


def logits_for(driver):
    return torch.linspace(0, -1, 16).repeat(sum(len(r.drafts) + 1 for r in driver.requests), 1)


def sample(driver, runner):
    sampled = runner._sample(logits_for(driver), driver.spec_metadata).sampled_token_ids
    return [[token for token in row if token >= 0] for row in sampled.tolist()]


def after_a_placeholder():
    return sample(*runner_with([request(), request(bad_words=[[0, 1, 0]])]))


@pytest.mark.vllm_ascend("<0.19")
@pytest.mark.parametrize("profile", ["910b", "310p"])
def test_penalties_and_bad_words_see_the_last_token(profile):
    assert on_patched_host(profile, after_a_placeholder, without=WITHOUT) == [[1], [0]]
    assert on_patched_host(profile, after_a_placeholder) == [[2], [1]]


def a_step_while_disabled():
    driver, runner = runner_with([request()])
    manager().suspend("v1_async_history", "disabled", "")
    sample(driver, runner)
    return list(driver.states[0].output_token_ids)


@pytest.mark.vllm_ascend("<0.19")
def test_disable_leaves_no_placeholder_behind_to_take_a_later_tokens_place():
    assert on_patched_host("910b", a_step_while_disabled) == [0, 1]


def copy_drafts_to_the_host(runner, drafts):
    """The runner's own copy, which it makes after it has proposed."""
    runner._draft_token_ids = torch.tensor(drafts)
    runner.draft_token_ids_cpu = torch.zeros_like(runner._draft_token_ids)
    runner.num_spec_tokens = len(drafts[0])
    runner.draft_token_ids_event = torch.npu.Event()
    runner.draft_token_ids_copy_stream = torch.npu.Stream()
    with mock.patch.multiple(
        torch.cuda, current_stream=torch.npu.current_stream, stream=torch.npu.stream
    ):
        runner._copy_draft_token_ids_to_cpu(SimpleNamespace(has_structured_output_requests=False))


def with_drafts(source):
    """The tokens, and whether the step waited for the drafts on the device."""
    words = {"bad_words": [[0, 0, 0]]}
    driver, runner = runner_with([request([2, 3]), request(), request([0, 0], **words)])
    if source == "stale":
        copy_drafts_to_the_host(runner, [[7, 7]] * 3)
        sample(driver, runner)
        for drafts in driver.batch.spec_token_ids:
            drafts[:] = [-1] * len(drafts)
    if source == "from before enable":
        copy_drafts_to_the_host(runner, [[7, 7]] * 3)
        manager().suspend("v1_async_history", "disabled", "")
        manager().resume("v1_async_history")
    if source == "host":
        copy_drafts_to_the_host(runner, [[2, 3], [7, 7], [0, 0]])
    on_device = driver.spec_metadata.draft_token_ids
    on_device.tolist = mock.Mock(wraps=on_device.tolist)
    return sample(driver, runner), on_device.tolist.called


@pytest.mark.vllm_ascend(">=0.14")
@pytest.mark.parametrize("profile", ["910b", "310p"])
@pytest.mark.parametrize("source", ["host", "device", "stale", "from before enable"])
def test_penalties_and_bad_words_see_the_drafts(profile, source):
    tokens, waited = on_patched_host(profile, with_drafts, source)
    assert tokens == [[2, 3, 4], [2], [0, 0, 1]]
    assert waited == (source != "host")


@pytest.mark.vllm_ascend(">=0.19")
def test_the_released_runner_ignores_the_drafts():
    tokens, _ = on_patched_host("910b", with_drafts, "host", without=WITHOUT)
    assert tokens == [[2, 2], [2], [0, 0, 0]]


def three_steps_of_sample_tokens():
    from vllm_ascend.worker import model_runner_v1

    driver, runner = runner_with([request()])
    driver.states[0].output_token_ids.pop()
    driver.batch.sampled_token_ids_cpu = None
    unused = ("kv_connector_output", "speculative_config", "debugger", "dynamic_eplb")
    vars(runner).update(
        dict.fromkeys((*unused, "supports_mm_inputs")),
        model_config=SimpleNamespace(
            enable_return_routed_experts=False, logprobs_mode="raw_logprobs"
        ),
        async_output_copy_stream=torch.npu.Stream(),
        requests={"0": driver.states[0]},
        max_model_len=driver.max_length,
        num_discarded_requests=0,
        num_spec_tokens=0,
        discard_request_indices=SimpleNamespace(np=torch.zeros(0, dtype=torch.long).numpy()),
        num_prompt_logprobs={},
    )
    state = model_runner_v1.ExecuteModelState
    scheduled = SimpleNamespace(total_num_scheduled_tokens=1, num_scheduled_tokens={"0": 1})
    tokens = []
    with (
        mock.patch.object(torch, "Event", torch.npu.Event),
        mock.patch.multiple(
            torch.cuda, current_stream=torch.npu.current_stream, stream=torch.npu.stream
        ),
    ):
        for _ in range(3):
            runner.execute_model_state = state(*[None] * len(state._fields))._replace(
                scheduler_output=scheduled, logits=logits_for(driver), hidden_states=torch.zeros(1)
            )
            tokens += runner.sample_tokens(None).get_output().sampled_token_ids[0]
    return tokens


@pytest.mark.vllm_ascend("<0.19")
def test_a_request_does_not_repeat_itself_from_step_to_step():
    assert on_patched_host("910b", three_steps_of_sample_tokens, without=WITHOUT) == [1, 1, 1]
    assert on_patched_host("910b", three_steps_of_sample_tokens) == [1, 2, 3]
