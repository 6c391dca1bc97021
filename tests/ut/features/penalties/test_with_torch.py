"""The torch back end's writes by column, and V2's step when the host gives it bounds."""

import random

import numpy as np
import pytest
import torch
from ascend_patches_testbed.record import Record

from ascend_patches.core import runtime
from ascend_patches.core.profiles import PROFILES
from ascend_patches.device.tensors import edit_columns, put_columns
from ascend_patches.features.penalties.reference import penalties
from ascend_patches.harness import scenarios
from tests.support.fixtures.ops import DEVICE
from tests.support.op_drivers import Slots


@pytest.fixture(params=["910b", "310p"])
def chip(request, mocker):
    mocker.patch.object(runtime, "profile", PROFILES[request.param])
    mocker.patch.object(runtime, "backend_of", return_value="torch")
    return request.param


@pytest.mark.parametrize("width", [1, 2, 4, 50_257, 151_936])
@pytest.mark.parametrize("rows", [[2], [1, 4], [0, 1, 2, 3, 4]])
def test_only_the_given_cells_change(chip, width, rows, mocker):
    mocker.patch("ascend_patches.device.tensors._COPIED_AT_ONCE", 2 * width)
    whole = torch.arange(5.0 * (width + 3), device=DEVICE).view(5, -1)
    expected, edges = whole.clone(), [-(-width // count) for count in (3, 4)]
    near = [0, width - 1, *(edge + step for edge in edges for step in (-1, 0, 0, 1))]
    columns = torch.tensor([near] * len(rows), device=DEVICE).clamp(0, width - 1)
    edit_columns(whole[:, :width], np.array(rows), columns.int(), lambda values: -1 - values)
    expected[torch.tensor(rows)[:, None], columns] = -1 - expected[rows].gather(1, columns)
    assert whole.equal(expected)
    outside = torch.tensor([[-1, width], [width - 1, width + 1]], device=DEVICE)
    put_columns(whole[:2, :width], outside, whole.new_full((2, 2), 0.5))
    expected[1, width - 1] = 0.5
    assert whole.equal(expected)


@pytest.mark.parametrize("chip", ["910b"], indirect=True)
@pytest.mark.parametrize("repetition", [1.0, 1.3])
@pytest.mark.parametrize("drafts", [0, 2])
def test_v2_needs_no_wait_with_bounds_however_loose(chip, repetition, drafts):
    rng = random.Random(0)
    requests = [scenarios.penalised(rng, 300, length, 9, drafts) for length in (1, 40, 7)]
    for request in requests:
        request.repetition_penalty = repetition
    with Record(chip):  # so that the tables count as the device's
        driver = Slots(requests, 300)
        logits, step = torch.randn(3 + 3 * drafts, 300, device=DEVICE), driver.step()
    expected = penalties(logits, driver.rows())
    with Record(chip) as record:
        driver.penalties.apply(logits, step, 3, (5000, drafts + 1))
    torch.testing.assert_close(logits.cpu(), expected)
    assert (record.waits, record.off_the_core()) == ([], set())
