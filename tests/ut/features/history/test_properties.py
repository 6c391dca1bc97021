"""Seeded random batches and edits, against the plain reference."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_patches.features.bad_words.reference import bad_words
from ascend_patches.features.penalties.reference import penalties
from ascend_patches.harness import scenarios
from ascend_patches.harness.request import Request
from tests.support.op_drivers import Lists, ListWords, Slots, SlotWords

pytestmark = pytest.mark.usefixtures("backend")
VOCAB = 70
# Few ids, so that they collide; and the edges of the vocabulary and of a mask's words.
TOKEN = st.sampled_from([-1, 0, 0, 3, 3, 4, 5, 31, 32, 63, 69, VOCAB])


def tokens(most, least=0):
    return st.lists(TOKEN, min_size=least, max_size=most)


REQUEST = st.builds(
    Request,
    prompt=tokens(6, 1),
    output=tokens(6),
    drafts=tokens(10),
    repetition_penalty=st.sampled_from([1.0, 0.5, 1.3]),
    frequency_penalty=st.sampled_from([0.0, -0.3, 0.7]),
    presence_penalty=st.sampled_from([0.0, 1.1]),
    bad_words=st.lists(st.lists(st.sampled_from([0, 3, 4]), min_size=1, max_size=4), max_size=6),
)
BATCH = st.lists(REQUEST, min_size=1, max_size=3)
STEP = st.tuples(st.lists(tokens(11), min_size=3, max_size=3), tokens(3), st.none() | REQUEST)


@pytest.mark.parametrize(
    ("make", "answer"),
    [
        (Slots, penalties),
        (Lists, penalties),
        (SlotWords, bad_words),
        (ListWords, bad_words),
    ],
)
@given(requests=BATCH, steps=st.lists(STEP, max_size=2))
def test_any_batch_matches_the_reference_at_every_step(make, answer, requests, steps):
    driver = make(requests, VOCAB)
    scenarios.compare(driver, answer, torch.float32, padding=10)
    for sampled, drafts, newcomer in steps:
        requests[0].drafts = drafts
        driver.advance(sampled[: len(requests)])
        if newcomer:
            driver.replace(len(requests) - 1, newcomer)
        scenarios.compare(driver, answer, torch.float32, padding=10)


EDITS = {
    "append": lambda tokens, at, new: tokens.extend(new),
    "placeholders": lambda tokens, at, new: tokens.extend([-1, -1]),
    "fill": lambda tokens, at, new: tokens.__setitem__(slice(at, None), new),
    "fill_from_the_end": lambda tokens, at, new: tokens.__setitem__(slice(-2, None), new),
    "overwrite": lambda tokens, at, new: tokens and tokens.__setitem__(at % len(tokens), 5),
    "overwrite_last": lambda tokens, at, new: tokens and tokens.__setitem__(-1, 4),
    "roll_back": lambda tokens, at, new: tokens.__delitem__(slice(at, None)),
    "cut_backwards": lambda tokens, at, new: tokens.__delitem__(slice(None, None, -2)),
    "pop": lambda tokens, at, new: tokens and tokens.pop(),
    "insert": lambda tokens, at, new: tokens.insert(at, 31),
    "remove": lambda tokens, at, new: 3 in tokens and tokens.remove(3),
    "clear": lambda tokens, at, new: tokens.clear(),
    "double": lambda tokens, at, new: tokens.__imul__(2),
    "reverse": lambda tokens, at, new: tokens.reverse(),
}
EDIT = st.tuples(st.sampled_from(list(EDITS)), st.integers(0, 8), tokens(3))


@pytest.mark.parametrize("watched", [True, False])
@settings(max_examples=40)
@given(output=tokens(8), steps=st.lists(st.lists(EDIT, max_size=3), max_size=4), swap=st.booleans())
def test_v1_follows_any_edit_of_a_list_and_any_reordering(watched, output, steps, swap):
    edited = Request([1], output, [], 1.2, 0.5, 0.25)
    driver = Lists([edited, Request([4], [3], [], 2.0, 1.0, 0.0)], VOCAB, watched)
    its_list = driver.outputs[0]
    for edits in [[], *steps]:
        for name, at, new in edits:
            EDITS[name](edited.output, at, new)
            EDITS[name](its_list, at, new)
        if swap:
            driver.requests.reverse()
            driver.outputs.reverse()
            driver.rebuild()
        scenarios.compare(driver, penalties, torch.float32)


@pytest.mark.large
def test_a_list_that_outgrows_its_room_goes_dense_and_stays_right(mocker):
    mocker.patch("ascend_patches.features.penalties.v2_ops._STEPS_BETWEEN_SETTLING", 3)
    rng = random.Random(0)
    request = Request(rng.sample(range(4100), 270), [], [], 1.2, 0.1, 0.3)
    driver = Slots([request], 4100, sparse_share=304 / 4100)
    for _ in range(12):
        request.drafts = rng.sample(range(4100), 1)
        scenarios.compare(driver, penalties, torch.float32)
        driver.advance([[*request.drafts, *rng.sample(range(4100), 3), request.prompt[0]]])
    assert len({*request.prompt, *request.output}) > 304
