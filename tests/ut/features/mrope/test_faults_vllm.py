"""Each fault is there without its patch, and gone with it."""

import pytest
import torch

from ascend_patches.features.mrope import check as mrope
from ascend_patches.harness.driver import CPU
from tests.support.ascend_rules import LaunchError
from tests.support.samplers import record_of


def test_mrope_launches_for_70_000_tokens(start, rules):
    rules(run=False)
    rope = mrope.layer(16, [4, 2, 2], True, torch.float16, CPU)
    inputs = mrope.inputs(rope, 70_000, 1, 1)
    start(without=["mrope"])
    with pytest.raises(LaunchError, match="less than 65536"):
        rope.forward_cuda(*inputs)
    start()
    rope.forward_cuda(*inputs)
    assert record_of("mrope").calls == 1
