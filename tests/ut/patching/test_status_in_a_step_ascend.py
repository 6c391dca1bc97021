"""The thread behind `status --live` may look at any moment of a step."""

import sys

import pytest
import torch

from ascend_patches.harness.request import Request
from tests.support.patched_host import on_patched_host
from tests.support.sampling_paths import DRIVERS, EVERY_PATH

VOCAB = 64


def states_in_a_step(runner):
    """As seen on first entering each of the release's functions."""
    from ascend_patches.patching.process import manager

    entered, states = set(), {}

    def look(frame, event, _):
        is_the_releases = frame.f_globals.get("__name__", "").startswith("vllm")
        if event == "call" and is_the_releases and frame.f_code not in entered:
            entered.add(frame.f_code)
            states.update({(each.id, each.state): each.reason for each in manager().snapshot()})

    requests = [Request(drafts=[5, 6], temperature=0.9, top_k=40, seed=seed) for seed in (7, None)]
    batch = DRIVERS[runner](requests, VOCAB)
    sys.setprofile(look)
    try:
        batch.sample(torch.randn(batch.step_rows, VOCAB))
    finally:
        sys.setprofile(None)
    return states


@pytest.mark.parametrize(("runner", "profile"), EVERY_PATH)
def test_no_patch_looks_failed_in_the_middle_of_a_step(runner, profile):
    states = on_patched_host(profile, states_in_a_step, runner)
    assert "applied" in {state for _, state in states}
    assert [reason for (_, state), reason in states.items() if state == "failed"] == []
