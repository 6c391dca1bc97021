"""The self-check times our grammar mask against the release's, and the faster one serves."""

from unittest import mock

import numpy as np
import pytest
import torch

from ascend_patches.features.structured_output import ops
from ascend_patches.features.structured_output.check import masked_by_the_runner
from ascend_patches.harness.checks import Model
from ascend_patches.harness.driver import CPU
from ascend_patches.patching.process import manager
from ascend_patches.self_check import run, trials
from tests.support.patched_host import on_patched_host

pytestmark = pytest.mark.vllm_ascend("<0.31")
RELEASE_TAKES = 100


def after_a_start(ours_takes):
    """Whether our mask then serves, and the tokens that a step leaves."""
    patch = next(patch for patch in manager().patches if patch.id == "v1_grammar_mask")

    def clock(step, *_):
        ours.reset_mock()
        step()
        return ours_takes if ours.called else RELEASE_TAKES

    with (
        mock.patch.object(ops, "apply", wraps=ops.apply) as ours,
        mock.patch.multiple(trials, is_interpreted=lambda: False, median_microseconds=clock),
        mock.patch.object(run, "_active", return_value={patch.id: patch}),
        mock.patch.object(run.Store, "load", return_value={}),
    ):
        run.at_start(manager(), Model(CPU, 1001, torch.float16, 128), lambda own: [own])
        ours.reset_mock()
        logits = masked_by_the_runner(torch.zeros(2, 32), [0, 0], [1], np.array([[5]], np.int32))
    return ours.called, logits.isfinite().sum(1).tolist()


@pytest.mark.parametrize("chip", ["910b", "310p"])
@pytest.mark.parametrize(("ours_takes", "ours_serves"), [(50, True), (200, False)])
def test_the_faster_mask_serves(chip, ours_takes, ours_serves):
    assert on_patched_host(chip, after_a_start, ours_takes) == (ours_serves, [32, 2])
