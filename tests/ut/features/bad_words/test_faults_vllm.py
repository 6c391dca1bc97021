"""Each fault is there without its patch, and gone with it."""

import pytest

from ascend_patches.features.bad_words.check import V2BadWordsDriver
from ascend_patches.harness.driver import CPU
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1DraftDriver
from tests.support.cases import banned


@pytest.mark.vllm(">=0.17,<0.28")
def test_a_bad_word_that_ends_in_the_drafts_is_banned_in_the_right_row(start, rules):
    def bans():
        request = Request([5], [10, 11], [12, 13], bad_words=[[12, 13, 40], [11, 11, 50]])
        return list(banned(V2BadWordsDriver([request], 128, CPU)).values())

    rules()
    start(without=["v2_bad_words"])
    assert bans() == [[], [50], []]
    start()
    assert bans() == [[], [], [40]]


@pytest.mark.vllm("<0.14")
def test_one_requests_words_are_not_banned_in_anothers_drafts(start):
    def bans():
        requests = [Request([1], [2], [3]), Request([1], [2], [3], bad_words=[[7]])]
        return list(banned(V1DraftDriver(requests, 8, CPU)).values())

    start(without=["v1_bad_words"])
    assert bans() == [[7], []]
    start()
    assert bans() == [[], [7]]
