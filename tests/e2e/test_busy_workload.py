"""The comparisons with unpatched vLLM mean something only while this holds."""

import pytest

from tests.e2e import busy_workload
from tests.e2e.engine import changed_by

# Every release gives the same tokens, and V1 shows this in a fraction of the time.
pytestmark = pytest.mark.vllm(">=0.23,<0.34")


def test_penalties_and_bad_words_change_exactly_the_requests_that_have_them(unpatched):
    assert changed_by(unpatched, "penalties") == busy_workload.WITH_PENALTIES
    assert changed_by(unpatched, "bad words") == busy_workload.WITH_BAD_WORDS
