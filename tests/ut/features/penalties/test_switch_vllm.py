"""V2 penalties that are turned off and on again under a request."""

import random

import torch

from ascend_patches.features.penalties.check import V2PenaltiesDriver
from ascend_patches.features.penalties.reference import penalties
from ascend_patches.harness import scenarios
from ascend_patches.patching import process
from tests.support.samplers import HAS_V2_STATES

VOCAB = 256


@HAS_V2_STATES
def test_a_request_is_listed_anew_once_after_enable(start, rules):
    """A step would catch the list up too, but at the square of the tokens that it has missed."""
    launches, rng = rules(), random.Random(0)
    start()
    driver = V2PenaltiesDriver([scenarios.penalised(rng, VOCAB, 5, 3, 0)], VOCAB)

    def step():
        launches.clear()
        scenarios.compare(driver, penalties, torch.float32)
        driver.advance([scenarios.tokens(rng, 4, VOCAB)])
        return "list_tokens" in {launch.kernel for launch in launches}

    step()
    process.manager().suspend("v2_penalties", "disabled", "")
    assert [step(), step()] == [False, False]
    process.manager().resume("v2_penalties")
    assert [step(), step()] == [True, False]
