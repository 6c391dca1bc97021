"""Each fault is there with its patch switched off, and gone with it on."""

import pytest
import torch

from ascend_patches.features.bad_words.check import V2BadWordsDriver
from ascend_patches.features.penalties.check import V2PenaltiesDriver
from ascend_patches.harness.driver import CPU
from ascend_patches.harness.request import Request
from tests.support.ascend_rules import LaunchError, launch_rules
from tests.support.cases import STRENGTHS
from tests.support.hollow import hollow_tensors
from tests.support.samplers import HAS_V2_STATES

VOCAB = 151_936


def launches_of_one_step(make, request, rows):
    """The rows are one request's drafts, which is quicker to set up than as many requests."""
    request.drafts = [1] * (rows - 1)
    with launch_rules(run=False):
        driver = make([request], VOCAB, CPU)
    with hollow_tensors(wider_than=100_000), launch_rules(run=False) as launches:
        driver.process(torch.empty(rows, VOCAB))
    return [launch.programs for launch in launches]


@HAS_V2_STATES
@pytest.mark.parametrize(
    ("patch_id", "make", "settings", "too_many"),
    [
        ("v2_penalties", V2PenaltiesDriver, STRENGTHS, 3450),
        ("v2_bad_words", V2BadWordsDriver, {"bad_words": [[n] for n in range(128)]}, 512),
    ],
    ids=["penalties", "bad_words"],
)
def test_a_large_batch_launches(start, patch_id, make, settings, too_many):
    start(without=[patch_id])
    assert launches_of_one_step(make, Request([1], **settings), too_many - 1)
    with pytest.raises(LaunchError, match="less than 65536"):
        launches_of_one_step(make, Request([1], **settings), too_many)
    start()
    for rows in (too_many, 65_536):
        assert 0 < max(launches_of_one_step(make, Request([1], **settings), rows)) <= 40
