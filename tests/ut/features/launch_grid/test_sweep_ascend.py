"""A whole sampling step, with every option on, asks for no launch that the chip would refuse."""

import pytest
import torch

from ascend_patches.harness.request import Request
from tests.support.ascend_rules import launch_rules
from tests.support.hollow import hollow_tensors
from tests.support.host import on_host
from tests.support.patched_host import on_patched_host
from tests.support.sampling_paths import DRIVERS, EVERY_PATH, path

VOCAB = 151_936


def request(index, drafts):
    """Every fourth is greedy. An option that one request has is launched for the whole batch."""
    return Request(
        prompt=[1, 2, 3],
        output=[4, 5][: index % 3],
        drafts=[6, 7, 8][:drafts],
        temperature=0.0 if index % 4 == 3 else 0.7,
        top_k=20,
        top_p=0.9,
        min_p=0.01,
        logit_bias={9: 1.0} if index < 2 else None,
        repetition_penalty=1.1,
        frequency_penalty=0.1,
        presence_penalty=0.1,
        logprobs=2,
        seed=index if index < 2 else None,
        bad_words=[[5, 10 + word] for word in range(128 if index < 2 else 0)],
    )


def refused_launches(runner, profile, rows, drafts):
    requests = [request(index, drafts) for index in range(max(1, rows // (1 + drafts)))]
    with hollow_tensors(100_000), launch_rules(profile, run=False, enforce=False) as launches:
        batch = DRIVERS[runner](requests, VOCAB)
        output = batch.step(torch.empty(batch.step_rows, VOCAB))
    assert len(output.sampled_token_ids) == len(requests)
    return {launch.kernel for launch in launches if launch.refusal}


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("rows", [1, 512, 8192])
@pytest.mark.parametrize(("runner", "profile"), EVERY_PATH)
def test_the_chip_takes_every_launch_of_a_step(runner, profile, rows, drafts):
    batch = (runner, profile, rows, drafts)
    # The fast step would spare the release's kernels their launch.
    assert not on_patched_host(profile, refused_launches, *batch, without=[f"{runner}_step"])


@pytest.mark.parametrize(
    ("runner", "profile", "rows", "drafts", "kernel"),
    [
        path("v2", "910b", 512, 0, "_gumbel_sample_kernel", releases="<0.27,!=0.18.*"),
        path("v2", "910b", 2048, 3, "_resample_kernel", releases=">=0.25,<0.27"),
        path("v2", "910b", 8192, 3, "_compute_local_logits_stats_kernel", releases=">=0.25,<0.27"),
        path("v1", "310p", 1, 3, "expand_kernel"),
    ],
)
def test_the_release_alone_asks_for_launches_that_fail(runner, profile, rows, drafts, kernel):
    assert kernel in on_host(profile, refused_launches, runner, profile, rows, drafts)
