"""Whatever one of our kernels is launched with in a step, it was launched with at the start."""

from unittest import mock

import pytest
import torch

from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.harness.v2 import v2_driver
from tests.support.patched_host import on_patched_host


def forms_at_the_start_and_in_a_step(make_batch):
    from ascend_patches.device.launch import Launcher

    forms, launch = [], Launcher.__call__

    def note(launcher, programs, *leading):
        dtypes = [value.dtype for value in (*leading, *launcher._fixed) if torch.is_tensor(value)]
        forms.append((launcher._kernel.fn.__name__, *dtypes))
        launch(launcher, programs, *leading)

    request = Request(output=[2], drafts=[3], temperature=1, presence_penalty=1, bad_words=[[4]])
    with mock.patch.object(Launcher, "__call__", note):
        batch = make_batch([request], 64)
        at_start = len(forms)
        batch.step(torch.randn(batch.step_rows, 64))
    return set(forms[:at_start]), set(forms[at_start:])


@pytest.mark.parametrize(
    ("make_batch", "kernels"),
    [
        pytest.param(V1Driver, {"penalise_lists"}, marks=pytest.mark.vllm("<0.34")),
        pytest.param(
            v2_driver,
            {"penalise_slots", "ban_words", "accept_drafts"},
            marks=pytest.mark.vllm_ascend(">=0.26,<0.27"),
        ),
    ],
)
def test_no_request_waits_for_a_compile(make_batch, kernels):
    at_start, in_step = on_patched_host("910b", forms_at_the_start_and_in_a_step, make_batch)
    assert {form[0] for form in in_step} == kernels
    assert in_step <= at_start
