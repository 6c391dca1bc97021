"""Each fault is there without its patch, and gone with it."""

from unittest import mock

import pytest
import torch

from ascend_patches.features.penalties.check import V2PenaltiesDriver
from ascend_patches.harness.driver import CPU
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1DraftDriver, V1Driver
from tests.support.cases import process
from tests.support.samplers import HAS_V1, HAS_V2_STATES


@HAS_V2_STATES
def test_a_stray_id_is_not_counted_against_the_next_request(start, rules):
    def neighbours_logits():
        requests = [
            Request([0], [], presence_penalty=1.0),
            Request([0], [4 + 2], presence_penalty=1.0),
        ]
        driver = V2PenaltiesDriver(requests, 4, CPU)
        # The stray write must land in the table, or the test would corrupt its own heap.
        assert driver.slots.req_id_to_index == {"0": 1, "1": 0}
        return process(driver, [0, 0, 0, 0])[0, 0].tolist()

    rules()
    start(without=["v2_penalties"])
    assert neighbours_logits() == [0, 0, -1, 0]
    start()
    assert neighbours_logits() == [0, 0, 0, 0]


@HAS_V1
@pytest.mark.parametrize("profile", ["910b", "310p"])
@pytest.mark.parametrize("driver", [V1Driver, V1DraftDriver])
def test_cudas_operator_is_not_called_where_tensors_claim_to_be_cuda(
    start, rules, mocker, profile, driver
):
    def penalised():
        made = driver([Request([0, 1], [2, 2], [2], repetition_penalty=2.0)], 4, CPU)
        with mock.patch.object(torch.Tensor, "is_cuda", True):
            return [row.tolist() for row in process(made, [2, -2, 2, 2]).values()]

    rules(profile)
    absent = AttributeError("no operator apply_repetition_penalties_")
    mocker.patch.object(
        torch.ops._C, "apply_repetition_penalties_", side_effect=absent, create=True
    )
    start(profile, without=["v1_penalties", "v1_rejection_penalties"])
    with pytest.raises(AttributeError, match="apply_repetition_penalties_"):
        penalised()
    start(profile)
    assert penalised() == [[1, -4, 1, 2]]
