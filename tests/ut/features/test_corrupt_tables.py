"""A table that a miscompiled kernel has filled with garbage may cost its own request a token.

It must not send a later kernel outside its tensors (the memory rules), or to another's row.
"""

import random

import pytest
import torch

from ascend_patches.features.penalties import v1_ops
from ascend_patches.features.penalties.reference import penalties
from ascend_patches.harness import scenarios
from ascend_patches.harness.request import Request
from tests.support.op_drivers import Lists, Slots, SlotWords

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)
VOCAB = 100
GARBAGE = [-(2**31), -(10**6), -1, 0, 5, 40, VOCAB, 3000, 10**6, 2**31 - 1]


def corrupt(cells, rng, share):
    spoilt = [rng.choice(GARBAGE) if rng.random() < share else cell for cell in cells.tolist()]
    cells.copy_(cells.new_tensor(spoilt))


def rows_changed(driver):
    """Run a step between guard rows and columns, and return the rows that it wrote."""
    guarded = torch.ones(driver.step_rows + 2, VOCAB + 28, device=driver.device)
    driver.process(guarded[1:-1, :VOCAB])
    assert (guarded[:, VOCAB:] == 1).all()
    return {row - 1 for row in (guarded != 1).any(1).nonzero().flatten().tolist()}


def between_neighbours(request_of, rng):
    return [Request([1], [2]), request_of(rng, VOCAB, 9, 4, 1), Request([1], [2])]


@pytest.mark.parametrize("seed", range(12))
def test_v2_lists(seed, backend):
    rng = random.Random(seed)
    driver = Slots(between_neighbours(scenarios.penalised, rng), VOCAB)
    driver.advance([[3], [77, 78], [3]])
    corrupt(driver.penalties._lists[1], rng, 0.4)
    assert rows_changed(driver) <= {1, 2}
    assert not driver.penalties._lists[::2].any()


@pytest.mark.parametrize("seed", range(12))
def test_v2_words(seed, backend):
    rng = random.Random(seed)
    driver = SlotWords(between_neighbours(scenarios.censored, rng), VOCAB)
    corrupt(driver.words._tables[1], rng, 0.3)
    assert rows_changed(driver) <= {1, 2}


@pytest.mark.parametrize("seed", range(6))
def test_v1_lists_and_plan(seed, backend, mocker):
    rng, launch = random.Random(seed), v1_ops._with_triton

    def with_garbage(logits, step):
        corrupt(step.table[0], rng, 0.5)
        corrupt(step.sent.view(4, -1)[1], rng, 0.5)
        launch(logits, step)

    mocker.patch.object(v1_ops, "_with_triton", with_garbage)
    assert rows_changed(Lists(between_neighbours(scenarios.penalised, rng), VOCAB)) <= {1, 2}


def test_a_join_owes_nothing_to_what_the_slot_and_the_scratch_held(backend, mocker):
    rng, new_empty = random.Random(0), torch.Tensor.new_empty
    mocker.patch.object(torch.Tensor, "new_empty", lambda *a, **k: new_empty(*a, **k).fill_(-7))
    driver = Slots(between_neighbours(scenarios.penalised, rng), VOCAB)
    for table in (driver.penalties._lists, driver.counts, driver.bits):
        corrupt(table[1], rng, 1)
    driver.replace(1, scenarios.penalised(rng, VOCAB, 9, 4, 1))
    scenarios.compare(driver, penalties, torch.float32)
