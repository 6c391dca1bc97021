"""Each fault is there without its patch, and gone with it."""

import pytest
import torch

from tests.support.patched_host import on_patched_host


def query_is_rotated_in_place():
    from ascend_patches.features.mrope import check as mrope

    layer = mrope.layer(128, [24, 20, 20], True, torch.float32, torch.device("cpu"))
    positions, q, k = mrope.inputs(layer, 2, 1, 1)
    return torch.equal(layer(positions, q, k)[0], q)


@pytest.mark.vllm_ascend(">=0.35")
def test_callers_that_drop_the_result_still_get_the_rotation():
    assert on_patched_host("910b", query_is_rotated_in_place, without=["mrope"])
    assert on_patched_host("910b", query_is_rotated_in_place)
