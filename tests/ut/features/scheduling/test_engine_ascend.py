"""An answer and its logprobs are exact near the limit, and through a reset or a preemption."""

from collections import deque
from functools import partial

import pytest
from ascend_patches_testbed.tiny_model import text

from tests.support.patched_host import on_patched_host
from tests.ut.features.scheduling.sweep import Ask, Case, faults, pause, reset

pytestmark = pytest.mark.vllm_ascend("<0.27")


def run(cases, drafts=None, *, without=(), chip="310p", **arguments):
    return on_patched_host(chip, faults, cases, drafts, without=without, **arguments)


def short(count, **options):
    return {"max_tokens": count, **options}


def disturbed(event, steps):
    """In a decode, beside a request at the limit; in each chunk of a prompt; and twice in a row."""
    scored = short(6, prompt_logprobs=0)
    return [
        *(Case([Ask(5, step, 0, short(14)), Ask(60, 2)], {step: event}) for step in steps),
        *(Case([Ask(20, step, 0, scored)], {step: event}, budget=8) for step in steps),
        Case([Ask(5, 1, 0, scored)], {1: event, 2: event}),
    ]


NEAR_THE_LIMIT = [Case([Ask(length, last)]) for length in range(56, 64) for last in (3, 4)]
CROWD = Case([Ask(5, 1, 0, short(22)), *(Ask(n, n % 13, n // 59) for n in range(54, 64, 2))])
CUT_SHORT = [Case([Ask(3, n, 0, short(9)), Ask(2, n + 2, 0, short(9))], budget=n) for n in (2, 6)]


def test_eagle_with_a_short_head_near_the_limit_and_through_resets():
    cases = [*NEAR_THE_LIMIT, CROWD, *CUT_SHORT, *disturbed(reset, (1, 2, 3))]
    assert run(cases, "eagle", drafter_length=32) == {}


# 0.13 makes no n-gram draft tokens for a request with logprobs.
NO_LOGPROBS = [Case([Ask(length, 0, 0, {"logprobs": None})]) for length in range(56, 64)]


def test_ngrams_near_the_limit():
    assert run([*NO_LOGPROBS, CROWD], "ngram") == {}


@pytest.mark.vllm_ascend("<0.24")
def test_without_the_patch_ngrams_overrun_the_row():
    (fault,) = run(NO_LOGPROBS[2:4], "ngram", without=["length_limit"]).values()
    assert "could not broadcast" in fault


@pytest.mark.vllm_ascend("==0.23.*")
def test_without_the_patch_eagle_hangs_or_dies_on_the_310p():
    found = run([Case([Ask(57, 3)]), Case([Ask(58, 3)])], "eagle", without=["length_limit"])
    assert "never ends" in found[0]
    assert "in embedding" in found[1]


@pytest.mark.vllm_ascend("==0.13.*")
def test_without_the_patch_a_request_outgrows_a_short_head():
    cases = [Case([Ask(28, 0, 0, short(10))])]
    (fault,) = run(cases, "eagle", drafter_length=32, without=["length_limit"]).values()
    assert "index 32 is out of bounds" in fault


@pytest.mark.vllm_ascend("==0.18.*")
def test_without_the_patch_a_request_that_misses_a_step_kills_the_engine():
    (fault,) = run([Case([Ask(59, 3)])], "eagle", without=["draft_placeholders"]).values()
    assert "in embedding" in fault


SEEDED = Ask(5, 0, 0, short(8, seed=3, temperature=1.0))
PAUSES = [Case([SEEDED]), Case([SEEDED], {1: reset}), *disturbed(pause, (1, 3))]


@pytest.mark.vllm_ascend(">=0.18")
def test_a_pause_changes_nothing_and_a_reset_keeps_a_seeded_answer():
    assert run([*PAUSES, *disturbed(reset, (3,))]) == {}


@pytest.mark.vllm_ascend("==0.26.*")
def test_without_the_patch_a_reset_changes_a_seeded_answer_and_loses_prompt_logprobs():
    found = run([*PAUSES[:2], *disturbed(reset, (3,))], without=["pause_and_reset"])
    assert "other tokens" in found[1]
    assert "prompt logprobs" in found[3]


@pytest.mark.vllm_ascend("==0.23.*")
def test_an_embedding_of_the_whole_length():
    cases = [Case([Ask(64, 1, 0, {"task": "embed"})], budget=budget) for budget in (21, 32, 64)]
    assert run(cases, runner="pooling") == {}


def queue_steps(count, core):
    """As with so many pipeline stages."""
    core.batch_queue_size, core.batch_queue = count, deque(maxlen=count)


def spelled_out(length, joins=0):
    """Its grammar allows only what the model would say, so a mask that is late shows."""
    return Ask(length, 0, joins, short(9, logprobs=None, regex=text(*range(1, 13))))


def with_grammars(stages):
    """The queue fills before a grammar needs a token: with another request, or with chunks."""
    events = {0: partial(queue_steps, stages)}
    return [
        Case([Ask(5, 1, 0, short(14)), spelled_out(3, joins=4)], events),
        Case([spelled_out(40)], events, budget=12),
        Case([Ask(5, 1, 0, short(6)), spelled_out(3, joins=3), spelled_out(4, joins=6)], events),
    ]


@pytest.mark.vllm_ascend(">=0.18")
@pytest.mark.parametrize(
    # 0.18 counts wrongly with EAGLE and such a queue, but no engine can start there with both.
    "drafts",
    [None, pytest.param("eagle", marks=pytest.mark.vllm_ascend(">=0.23"))],
)
def test_a_grammar_holds_with_three_or_more_steps_under_way(drafts):
    assert run([*with_grammars(3), *with_grammars(4)], drafts) == {}


@pytest.mark.vllm_ascend("==0.23.*")
def test_without_the_patch_a_mask_is_late():
    found = run(with_grammars(3), without=["grammar_holds"])
    assert ["wrong tokens" in fault for fault in found.values()] == [True] * 3, found


def preempted(events):
    """Both requests need a second block, and there is one."""
    asks = [[Ask(124, 1, 0, short(n)), Ask(123, 5, 0, short(12))] for n in (5, 6, 12)]
    return [Case(each, events) for each in asks]


FEW_BLOCKS = {"max_model_len": 140, "num_gpu_blocks_override": 4}
RECOMPUTE = {"scheduler_cls": "vllm_ascend.core.recompute_scheduler.AsyncRecomputeScheduler"}
ONE_TOKEN_JOINS = [Case([Ask(1, 1), Ask(1, 2, joins)]) for joins in (1, 2)]


def on(release, *values, id):
    return pytest.param(*values, marks=pytest.mark.vllm_ascend(f"=={release}.*"), id=id)


@pytest.mark.parametrize(
    ("patch", "cases", "arguments", "fault"),
    [
        on(
            "0.23",
            "waiting_requests",
            preempted({0: partial(queue_steps, 3)}),
            FEW_BLOCKS,
            "wrong tokens",
            id="pipeline",
        ),
        on(
            "0.26",
            "waiting_requests",
            preempted({}),
            FEW_BLOCKS | RECOMPUTE,
            "placeholders >= 0",
            id="recompute",
        ),
        on(
            "0.26",
            "length_limit",
            ONE_TOKEN_JOINS,
            {"drafts": "eagle", "max_model_len": 4},
            "scheduled > 0",
            id="padding",
        ),
    ],
)
def test_a_fault_of_one_scheduler(patch, cases, arguments, fault):
    other = "v1_pipeline_chunks"  # on 0.23, its own wait cures the first fault too
    assert fault in str(run(cases, without=[patch, other], **arguments))
    assert run(cases, without=[other], **arguments) == {}
