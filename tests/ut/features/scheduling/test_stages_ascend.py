"""With real pipeline stages, the first stage reads the right tokens under any schedule."""

from functools import partial

import pytest

from tests.ut.features.scheduling.sweep import Ask, Case, reset
from tests.ut.features.scheduling.test_engine_ascend import (
    CROWD,
    CUT_SHORT,
    disturbed,
    run,
    short,
    spelled_out,
)

pytestmark = [pytest.mark.matrix, pytest.mark.vllm_ascend("<0.27")]


def set_budget(tokens, core):
    core.scheduler.max_num_scheduled_tokens = tokens


def missing(steps):
    """For so many steps there is room for only the first request."""
    events = {3: partial(set_budget, 1), 3 + steps: partial(set_budget, 9)}
    return Case([Ask(2, 1, 0, short(9)), Ask(2, 2, 0, short(9))], events)


SPLIT = Case([Ask(20, 1, 0, short(6))], budget=8)
# The first request ends, and the second moves to its row in the midst of its prompt.
MOVED = Case([Ask(5, 1, 0, short(3)), Ask(50, 2, 1, short(4))], budget=8)
CASES = [SPLIT, MOVED, *map(missing, (1, 2, 5)), CROWD, *CUT_SHORT, *disturbed(reset, (2, 3))]
CASES.append(Case([Ask(5, 1, 0, short(14)), spelled_out(3, joins=4)]))


def on(releases, *values):
    return pytest.param(*values, marks=pytest.mark.vllm_ascend(releases))


@pytest.mark.parametrize(
    "arguments",
    [
        on("==0.13.*", {"async_scheduling": False}),  # it has no other way with stages
        on(">=0.18", {}),
        on("==0.23.*", {"pipeline_parallel_size": 4}),
        on(">=0.24", {"drafts": "ngram"}),
        on(">=0.24", {"drafts": "eagle"}),
    ],
)
def test_answers_and_logprobs_are_exact(arguments):
    assert run(CASES, **{"pipeline_parallel_size": 3, **arguments}) == {}


@pytest.mark.parametrize(
    ("cases", "drafts"),
    [
        on("==0.18.*", [SPLIT, MOVED, missing(1)], None),
        on("==0.23.*", [missing(1)], None),
        on("==0.26.*", [SPLIT], None),
        on("==0.26.*", [Case([Ask(20, 1, 0, short(6))])], "ngram"),
    ],
)
def test_without_the_patch_tokens_are_wrong(cases, drafts):
    found = run(cases, drafts, without=["v1_pipeline_chunks"], pipeline_parallel_size=3)
    assert ["wrong tokens" in fault for fault in found.values()] == [True] * len(cases), found


@pytest.mark.vllm_ascend("<0.24")
def test_draft_tokens_are_refused_at_the_start_since_they_would_kill_the_engine():
    start = partial(run, [Case([Ask(20, 1, 0, {"logprobs": None})])], "ngram")
    with pytest.raises(ValueError, match="Remove --speculative-config or --pipeline-parallel"):
        start(pipeline_parallel_size=2)
    (fault,) = start(without=["request_checks"], pipeline_parallel_size=2).values()
    assert "Worker failed" in fault or "num_tokens_scheduled > 0" in fault
