"""What the operations launch under Ascend's rules, at sizes too large to interpret."""

import pytest
import torch

from ascend_patches.core import runtime
from ascend_patches.core.profiles import PROFILES
from ascend_patches.features.history.rows import HostRows
from ascend_patches.features.mrope import ops as mrope
from ascend_patches.features.penalties import v1_ops as penalty_ops
from ascend_patches.harness.request import Request
from tests.support.ascend_rules import launch_rules
from tests.support.op_drivers import Lists, Slots, SlotWords

VOCAB = 151_936


@pytest.fixture
def launches(mocker):
    mocker.patch.multiple(runtime, profile=PROFILES["910b"], strict=True)
    with launch_rules("910b", run=False) as recorded:
        yield recorded


@pytest.mark.parametrize("rows", [1, 3450, 65_536])
@pytest.mark.parametrize("make", [Slots, SlotWords, Lists])
def test_the_grid_never_passes_the_cores(make, rows, launches):
    count = min(rows, 512)
    requests = [
        Request([1], [2], [3] * (rows // count - 1), presence_penalty=1.0, bad_words=[[4]] * 128)
        for _ in range(count)
    ]
    driver = make(requests, VOCAB)
    admission = len(launches)
    driver.process(torch.zeros(1, VOCAB).expand(len(driver.rows()), -1))
    assert len(launches) == admission + 1
    assert all(1 <= launch.programs <= 40 for launch in launches)


def test_nor_does_it_for_mrope(launches):
    q = torch.zeros(70_000, 128)
    mrope.rotate(q[:, 0].long(), q, q, torch.zeros(9, 128), 128, [24, 20, 20], True, True)
    assert [launch.programs for launch in launches] == [40]


def test_no_rows_launch_nothing(launches):
    driver = Slots([Request([1])], 8)
    nothing, none = torch.zeros(0, 8), torch.zeros(0, dtype=torch.int32)
    step = (none, none, none)
    driver.penalties.apply(nothing, step, 0)
    driver.words.apply(nothing, step)
    penalty_ops.apply(nothing, HostRows([]), none, (none, none, none))
    mrope.rotate(none, nothing, nothing, torch.zeros(9, 8), 8, [2, 1, 1], False, True)
    assert launches == []
