import pytest
import torch

from ascend_patches.features.history.check import runner_mid_step
from ascend_patches.harness.request import Request
from ascend_patches.harness.runners import runner_sample
from ascend_patches.harness.v1 import V1Driver
from tests.support.patched_host import on_patched_host


def sample_after_rejected_drafts():
    """The runner assumes that all three were accepted, and learns otherwise only as it samples."""
    request = Request(output=[0], drafts=[2, 2, 2], min_tokens=4, stop_token_ids=[2])
    driver = V1Driver([request], 3)
    runner = runner_mid_step(driver, [[0, -1, -1, -1]])
    driver.states[0].output_token_ids.extend([-1] * 3)
    driver.batch.refresh_metadata()
    logits = torch.tensor([1.0, 0.0, 5.0]).repeat(4, 1)
    return runner_sample(runner, driver, logits).sampled_token_ids[0, 0].item()


@pytest.mark.vllm_ascend(">=0.19,<0.31")
def test_placeholders_for_rejected_draft_tokens_do_not_count():
    assert on_patched_host("910b", sample_after_rejected_drafts, without=["min_tokens"]) == 2
    assert on_patched_host("910b", sample_after_rejected_drafts) == 0


def sample_after_a_neighbour_with_bad_words_has_joined():
    """Until then, nothing filled in this request's placeholders."""
    driver = V1Driver([Request(output=[0], min_tokens=6, stop_token_ids=[2]), Request()], 3)
    driver.states[0].output_token_ids.extend([-1] * 2)
    fifth_to_seventh = []
    for step in range(3):
        runner = runner_mid_step(driver, [[0], [0]])
        if step == 0:
            driver.replace(1, Request(output=[0], bad_words=[[1]]))
        driver.batch.refresh_metadata()
        output = runner_sample(runner, driver, torch.tensor([1.0, 0.0, 5.0]).repeat(2, 1))
        fifth_to_seventh.append(output.sampled_token_ids[0, 0].item())
    return fifth_to_seventh


@pytest.mark.vllm_ascend(">=0.19,<0.31")
def test_another_requests_history_does_not_put_the_end_off():
    sample = sample_after_a_neighbour_with_bad_words_has_joined
    assert on_patched_host("910b", sample, without=["min_tokens"]) == [0, 0, 0]
    assert on_patched_host("910b", sample) == [0, 0, 2]
