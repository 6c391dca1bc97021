"""Models that sample for themselves: they build samplers, and edit the metadata."""

import dataclasses

import pytest
import torch

from ascend_patches.features.history.plain_outputs import PlainOutputs
from ascend_patches.harness import host_memory
from ascend_patches.harness.checks import assert_close
from ascend_patches.harness.driver import CPU
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1DraftDriver, V1Driver
from ascend_patches.harness.v2 import v2_driver
from tests.support.samplers import HAS_V1, HAS_V2_STATES, record_of

EDITS = {
    "none": lambda metadata: {},
    "blanked in place": lambda metadata: {"prompt_token_ids": metadata.prompt_token_ids.fill_(8)},
    "one id changed": lambda metadata: metadata.prompt_token_ids[0, :1].add_(1).numel() and {},
    "replaced": lambda metadata: {"prompt_token_ids": torch.zeros(2, 1, dtype=torch.long)},
    "other strengths": lambda metadata: {"repetition_penalties": torch.full((2,), 3.0)},
}


@torch.inference_mode()
def three_steps(make, edit):
    """The model edits the last two."""
    driver = make(
        [Request([1, 2], [3], [6], repetition_penalty=2.0), Request([4], [5], [7])], 8, CPU
    )
    results = [driver.process(torch.ones(2, 8))]
    for token in (0, 7):
        driver.advance([[token], [token]])
        driver.metadata = dataclasses.replace(driver.metadata, **edit(driver.metadata))
        results.append(driver.process(torch.ones(2, 8)))
    return torch.stack(results)


@HAS_V1
@pytest.mark.parametrize("make", [V1Driver, V1DraftDriver])
@pytest.mark.parametrize("edit", EDITS)
def test_edited_metadata_is_penalised_as_in_the_release(start, mocker, make, edit):
    start(without=["v1_penalties", "v1_rejection_penalties"])
    expected = three_steps(make, EDITS[edit])
    start()
    downloads = mocker.spy(PlainOutputs, "watch")
    assert_close(three_steps(make, EDITS[edit]), expected)
    assert record_of("v1_penalties").calls + record_of("v1_rejection_penalties").calls == 3
    assert downloads.call_count == (0 if edit == "none" else 2)


@HAS_V1
def test_a_v1_sampler_built_at_every_step_launches_nothing(start, rules):
    launches = rules()
    start()
    sampler = type(V1Driver([Request()], 8, CPU).sampler)
    launches.clear()
    sampler()
    assert launches == []


@HAS_V2_STATES
def test_a_v2_sampler_built_again_for_the_same_requests_launches_nothing(start, rules, mocker):
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    launches = rules()
    start()
    built = mocker.spy(Sampler, "__init__")
    v2_driver([Request()], 64, CPU)
    assert {"penalise_slots", "ban_words"} <= {launch.kernel for launch in launches}
    launches.clear()
    with host_memory.shared_with(CPU):
        Sampler(*built.call_args.args[1:], **built.call_args.kwargs)
    assert launches == []
