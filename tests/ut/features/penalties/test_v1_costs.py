"""A V1 step's work follows its new tokens. These count the work; benchmarks time it."""

import pickle

import pytest
import torch

from ascend_patches.features.history.rows import HostRows
from ascend_patches.features.history.watched_output import WatchedOutput
from ascend_patches.features.penalties import v1_ops as penalty_ops
from ascend_patches.features.penalties.v1_tallies import Tally, TokenTallies
from ascend_patches.harness.request import Request
from tests.support.cases import process
from tests.support.fixtures.ops import DEVICE
from tests.support.op_drivers import Lists, ListWords

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("watched", [True, False])
def test_a_filled_in_placeholder_counts_without_a_recount(watched, mocker):
    driver = Lists([Request([0], [2, -1], presence_penalty=1.0)], 4, watched)
    assert process(driver, [0] * 4)[0, 0].tolist() == [0, 0, -1, 0]
    recount = mocker.spy(Tally, "__init__")
    driver.outputs[0][-1] = 3
    driver.outputs[0].append(-1)
    assert process(driver, [0] * 4)[0, 0].tolist() == [0, 0, -1, -1]
    recount.assert_not_called()


@pytest.mark.parametrize("watched", [True, False])
def test_a_step_uploads_as_much_after_a_long_history_as_after_a_short_one(watched, mocker):
    upload, sizes = mocker.spy(penalty_ops, "upload"), []
    for repeats in (1, 5000):
        requests = [
            Request([0, 1] * n, [2, 3] * repeats, presence_penalty=1.0) for n in (1, repeats)
        ]
        driver = Lists(requests, 8, watched)
        process(driver, [0] * 8)
        driver.advance([[4], [2]])
        process(driver, [0] * 8)
        sizes.append(upload.spy_return.numel())
    assert sizes[0] == sizes[1] < 30


def test_a_finished_requests_slot_is_used_again():
    tallies = TokenTallies(DEVICE, 0, 100)
    for first in range(20):
        _, lengths = tallies.catch_up([WatchedOutput([], range(first, 50), True)], None)
        assert lengths == [50 - first]
    assert len(tallies.table.starts) == 8


def test_many_bad_words_are_one_write_a_step():
    driver = ListWords([Request([0], [1], [2], bad_words=[[3], [1, 4]]) for _ in range(30)], 8)
    logits = torch.zeros(60, 8, device=DEVICE)
    driver.process(logits)
    assert (logits.isinf().sum(), logits._version) == (90, 1)


def test_to_other_code_our_lists_are_plain_lists():
    output = WatchedOutput([1, 2], [0], True)
    assert type(pickle.loads(pickle.dumps(output))) is list
    assert list(HostRows([output, [3]], [[7, 8], []])) == [[1, 2, 7, 8], [3]]
    assert HostRows([output, [3]], [[7, 8], []], [2, 0]) == [[1, 2], [1, 2, 7]]
