from unittest import mock

import numpy as np
import pytest
import torch

from ascend_patches.features.structured_output import ops
from ascend_patches.features.structured_output.check import CHECKS, masked_by_the_runner
from ascend_patches.harness.checks import Model
from ascend_patches.harness.driver import CPU
from ascend_patches.patching.process import manager
from ascend_patches.self_check import run
from tests.support.patched_host import on_patched_host

pytestmark = pytest.mark.vllm_ascend("<0.31")


def stays_in_place():
    for case in CHECKS["v1_grammar_mask"].cases(CPU):
        case.run()
    with torch.inference_mode():
        logits = torch.zeros(2, 32, dtype=torch.float16)
    masked = masked_by_the_runner(logits, [0, 0], [1], np.array([[5]], np.int32))
    assert masked.isfinite().sum(1).tolist() == [32, 2]
    return masked is logits


@pytest.mark.parametrize("profile", ["910b", "310p"])
def test_the_logits_are_masked_without_leaving_the_device(profile):
    assert on_patched_host(profile, stays_in_place)


def test_without_the_patch_the_same_masks_take_them_to_the_host():
    assert not on_patched_host("910b", stays_in_place, without=["v1_grammar_mask"])


def verdict_when(is_wrong):
    patch = next(patch for patch in manager().patches if patch.id == "v1_grammar_mask")
    with mock.patch.object(ops, "apply", wraps=None if is_wrong else ops.apply):
        return run.afresh(manager(), [patch], Model(CPU, 1001, torch.float16, 128))[patch.id].serves


@pytest.mark.parametrize(("is_wrong", "serves"), [(False, "torch"), (True, "release")])
def test_a_mask_that_fails_its_self_check_steps_aside(is_wrong, serves):
    assert on_patched_host("910b", verdict_when, is_wrong) == serves
