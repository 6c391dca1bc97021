"""Each fault is there without its patch, and gone with it."""

import pytest
import torch
from ascend_patches_testbed.npu.allocator import early_reuses

from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1Driver
from tests.support.host import on_host
from tests.support.patched_host import on_patched_host
from tests.support.sampling_paths import path


def reads_of_reused_noise():
    batch = V1Driver([Request(temperature=0.7)] * 2, 16)
    with early_reuses() as found:
        for _ in range(2):
            batch.step(torch.randn(2, 16))
    return found


@pytest.mark.parametrize(
    ("runner", "profile"), [path("v1", "910b", releases="<0.26"), path("v1", "310p")]
)
def test_the_next_step_cannot_overwrite_noise_that_is_still_to_be_read(runner, profile):
    assert on_host(profile, reads_of_reused_noise)
    assert not on_patched_host(profile, reads_of_reused_noise)


@pytest.mark.vllm_ascend(">=0.26,<0.27")
def test_a_release_that_records_the_stream_needs_no_patch():
    assert not on_host("910b", reads_of_reused_noise)
