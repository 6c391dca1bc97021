"""The V1 runner with drafts, while requests join, finish and are preempted."""

import pytest

from tests.e2e.engine import (
    assert_drafts_were_accepted_and_rejected,
    assert_requests_reached,
    assert_requests_were_preempted,
)

pytestmark = pytest.mark.vllm(">=0.23,<0.34")

PATCHES = ["v1_penalties", "v1_rejection_penalties", "v1_bad_words"]


def backend(device, patch):
    return "torch" if device == "310p" or patch == "v1_bad_words" else "triton"


@pytest.fixture(scope="module", params=["910b", "310p"])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def with_ngram(device, run_busy, ngram):
    return run_busy(ngram, runner="v1", device=device)


@pytest.fixture(scope="module")
def with_async_eagle(run_busy, eagle):
    """vLLM schedules EAGLE asynchronously, so outputs and drafts first arrive as -1."""
    return run_busy(eagle, runner="v1", device="910b")


def test_ngram_drafts_give_the_tokens_of_unpatched_vllm(with_ngram, unpatched):
    assert with_ngram.sampler == "vllm.v1.sample.sampler"
    assert_drafts_were_accepted_and_rejected(with_ngram)
    assert_requests_were_preempted(with_ngram)
    assert with_ngram.tokens == unpatched.tokens


@pytest.mark.parametrize("patch", PATCHES)
def test_requests_with_ngram_drafts_reach_the_patch(with_ngram, device, patch):
    assert_requests_reached(with_ngram, patch, backend(device, patch))


def test_async_scheduling_gives_the_tokens_of_unpatched_vllm(with_async_eagle, unpatched):
    assert with_async_eagle.async_scheduling
    assert_drafts_were_accepted_and_rejected(with_async_eagle)
    assert_requests_were_preempted(with_async_eagle)
    assert with_async_eagle.tokens == unpatched.tokens


@pytest.mark.parametrize("patch", PATCHES)
def test_asynchronously_scheduled_requests_reach_the_patch(with_async_eagle, patch):
    assert_requests_reached(with_async_eagle, patch, backend("910b", patch))
