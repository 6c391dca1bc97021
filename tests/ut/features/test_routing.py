"""The operations keep off the AI CPU at a server's shapes, on which some of CANN's rules depend.

test_routing_ascend.py holds every patch to the same rules, through the releases' own classes.
"""

import random

import numpy as np
import pytest
import torch
from ascend_patches_testbed.record import Record

from ascend_patches.core import runtime
from ascend_patches.core.profiles import PROFILES
from ascend_patches.device.tensors import get_columns
from ascend_patches.features.bad_words.reference import bad_words
from ascend_patches.features.drafts import no_triton_ops
from ascend_patches.features.drafts.v2 import rejection_sample
from ascend_patches.features.filters.ops import keep_top
from ascend_patches.features.logprobs import ops as logprobs
from ascend_patches.features.nan_count import ops as nan_count
from ascend_patches.features.penalties.reference import penalties
from ascend_patches.features.structured_output import ops as grammar
from ascend_patches.harness import scenarios
from ascend_patches.harness.checks import VOCAB
from tests.support.fixtures.ops import DEVICE
from tests.support.op_drivers import Lists, ListWords, Slots, SlotWords

EDITS = {
    "V1 penalties": (Lists, scenarios.penalised, penalties),
    "V1 bad words": (ListWords, scenarios.censored, bad_words),
    "V2 penalties": (Slots, scenarios.penalised, penalties),
    "V2 bad words": (SlotWords, scenarios.censored, bad_words),
}


@pytest.fixture(params=["910b", "310p"])
def record(request, mocker):
    """Of the torch back end. The test enters it once its inputs are made."""
    mocker.patch.object(runtime, "profile", PROFILES[request.param])
    mocker.patch.object(runtime, "backend_of", return_value="torch")
    return Record(request.param)


def assert_on_the_core(record):
    assert any(call.module.startswith("ascend_patches.") for call in record.calls)
    assert record.off_the_core("ascend_patches.device") == set()
    assert record.off_the_core("ascend_patches.features") == set()


@pytest.mark.parametrize(("requests", "drafts"), [(1, 0), (1, 1), (4, 2)])
@pytest.mark.parametrize(
    ("record", "edit"),
    # The 310P's V2 sampler is its own, and keeps lists as V1 does.
    [("910b", edit) for edit in EDITS] + [("310p", edit) for edit in EDITS if "V1" in edit],
    indirect=["record"],
)
def test_edits_are_right_and_on_the_core(edit, requests, drafts, record):
    make, request_of, answer = EDITS[edit]
    rng = random.Random(0)
    batch = [request_of(rng, VOCAB, 400, 9, drafts) for _ in range(requests)]
    if "words" in edit:
        batch[0].bad_words += [[token] for token in range(0, VOCAB, 2000)]
    with record:
        driver = make(batch, VOCAB)
        driver.advance([[47_104]] * requests)
        scenarios.compare(driver, answer, torch.float32, padding=64)
    assert_on_the_core(record)


def test_top_k_and_top_p_of_more_rows_than_a_gather_takes(record):
    logits = torch.randn(2048, 400, device=DEVICE)
    k, p = logits.new_full((2048,), 50, dtype=torch.int32), logits.new_full((2048,), 0.9)
    with record:
        keep_top(logits, k, p)
    assert_on_the_core(record)


def test_twenty_logprobs_for_a_large_batch(record):
    scores = torch.randn(128, 8200, device=DEVICE)[:, :8192]
    sampled = scores.argmin(1)
    with record:
        ids, values, ranks = logprobs.of_best(scores, 20, sampled)
        ids, values = logprobs.with_chosen(
            scores, ids, logprobs.chosen_table({1: [7]}, 128, 20, DEVICE)
        )
    assert values.equal(scores.gather(1, ids.long()))
    assert (ids[1, 1].item(), set(ranks.tolist())) == (7, {8192})
    assert_on_the_core(record)


def test_many_columns_are_read_from_logits_of_any_layout(record):
    whole, columns = torch.randn(70, 70, device=DEVICE), torch.randint(60, (60, 40), device=DEVICE)
    for logits in (whole[10:, 10:], whole.T[10:, :60]):
        assert get_columns(logits, columns).equal(logits.gather(1, columns))


def test_the_grammar_mask_and_the_count_of_nans(record):
    logits = torch.zeros(3, VOCAB + 64, dtype=torch.float16, device=DEVICE)[:, :VOCAB]
    with record:
        grammar.apply(logits, np.ones((2, VOCAB // 32), np.int32), [0, -1, 1])
        nan_count.count(logits)
    assert_on_the_core(record)
    assert record.waits == []


@pytest.mark.parametrize("record", ["910b"], indirect=True)
def test_the_positions_of_draft_tokens_that_were_drawn_at_random(record):
    positions = torch.arange(4, device=DEVICE)
    arguments = (None, positions.float(), None, None, positions, None, None, positions.int())
    with record:
        rejection_sample(lambda *args: None, *arguments)
    assert_on_the_core(record)


def test_acceptance_without_triton(record):
    probs = torch.full((2, VOCAB), 1e-6, device=DEVICE)
    drafts, ends = (torch.tensor(ids, dtype=torch.int32, device=DEVICE) for ids in ([5, -1], [2]))
    with record:
        noise = no_triton_ops.expand(probs[:1], ends, 2)
        verdict = no_triton_ops.verify_at_random(drafts, None, probs, probs[:, 0], noise)
        no_triton_ops.emit(drafts, *verdict, ends, [2], 2)
    assert_on_the_core(record)
