"""Each fault is there without its patch, and gone with it."""

import pytest
import torch

from ascend_patches.harness.request import Request
from ascend_patches.harness.v2 import v2_driver
from tests.support.ascend_rules import LaunchError, launch_rules
from tests.support.host import on_host
from tests.support.patched_host import on_patched_host

VOCAB = 151_936


def greedy_tokens_of_the_last_rows(rows):
    """Only a launch of a few rows is run: all 65,560 programs would take minutes."""
    batch = v2_driver([Request()] * rows, VOCAB)
    logits = torch.zeros(rows, VOCAB)
    logits[-1, 151_000] = 1.0

    def is_small(launch):
        return launch.programs < 1000

    with launch_rules(run=is_small):
        return batch.sample(logits)[-1]


@pytest.mark.vllm_ascend("<0.27,!=0.23.*")
def test_a_batch_of_440_rows_samples():
    with pytest.raises(LaunchError, match=r"less than 65536.*_gumbel_sample_kernel"):
        on_host("910b", greedy_tokens_of_the_last_rows, 440)
    tokens = on_patched_host("910b", greedy_tokens_of_the_last_rows, 440, without=["v2_step"])
    assert tokens == [151_000]
