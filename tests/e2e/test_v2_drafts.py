"""The V2 runner with EAGLE drafts, while requests join, finish and are preempted."""

import pytest

from tests.e2e import busy_workload
from tests.e2e.engine import (
    assert_drafts_were_accepted_and_rejected,
    assert_requests_reached,
    assert_requests_were_preempted,
)
from tests.e2e.ring_model import words

pytestmark = pytest.mark.vllm(">=0.23")


@pytest.fixture(scope="module")
def patched(run_busy, eagle):
    return run_busy(eagle, runner="v2", device="910b")


def bad_words_said(run):
    return [
        word
        for request, tokens in zip(busy_workload.REQUESTS, run.tokens, strict=True)
        for word in request["sampling"].get("bad_words", [])
        if f" {word} " in f" {words(*tokens)} "
    ]


def test_drafts_give_the_right_tokens(patched, unpatched):
    assert_drafts_were_accepted_and_rejected(patched)
    assert_requests_were_preempted(patched)
    assert patched.tokens == unpatched.tokens


@pytest.mark.parametrize("patch", ["v2_penalties", "v2_bad_words"])
def test_requests_with_drafts_reach_the_patch(patched, patch):
    assert_requests_reached(patched, patch)


@pytest.mark.vllm(">=0.26,<0.27")
def test_bad_words_that_slip_through_vllms_drafts_are_stopped(patched, run_busy, eagle):
    assert bad_words_said(run_busy(eagle, runner="v2", device=None))
    assert bad_words_said(patched) == []
