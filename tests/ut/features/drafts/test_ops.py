"""The acceptance test of speculative sampling, on both back ends."""

import pytest
import torch

from ascend_patches.core import runtime
from ascend_patches.core.profiles import PROFILES
from ascend_patches.features.drafts.ops import Drafts, Scores, Verdict, accept
from tests.support.ascend_rules import launch_rules, memory_rules

VOCAB, BLOCK, STEPS = 12, 4, 3


@pytest.fixture(autouse=True)
def _restore_profile(monkeypatch):
    monkeypatch.setattr(runtime, "profile", runtime.profile)
    monkeypatch.setattr(runtime, "strict", True)


def summarised(logits, rows):
    blocks = rows.float().unflatten(1, (-1, BLOCK))
    maxima, argmax = blocks.max(dim=-1)
    sums = (blocks - maxima[..., None]).exp().nan_to_num().sum(dim=-1)
    return Scores(logits, maxima, sums, argmax + torch.arange(0, VOCAB, BLOCK))


def judge(profile, proposals, target, temperatures, draft=None):
    """Every request has the same `[STEPS + 1, VOCAB]` logits; its seed is its slot."""
    runtime.profile = PROFILES[profile]
    requests = len(proposals)
    steps = torch.cat([torch.arange(len(own) + 1) for own in proposals])
    drafts = Drafts(
        torch.tensor([token for own in proposals for token in (0, *own)], dtype=torch.int32),
        steps + 100,
        torch.tensor([0, *(len(own) + 1 for own in proposals)]).cumsum(0).int(),
        torch.arange(requests, dtype=torch.int32).flip(0),
        torch.tensor(temperatures).flip(0),
        torch.arange(requests),
    )
    if draft is not None:
        draft = summarised(draft[:STEPS].repeat(requests, 1, 1), draft[steps])
    out = Verdict(
        torch.zeros(requests, STEPS + 1, dtype=torch.int64),
        torch.zeros(requests, dtype=torch.int32),
        *torch.zeros(2, requests),
    )
    with launch_rules(profile), memory_rules():
        accept(drafts, summarised(target[steps], target[steps]), draft, out)
    return out


@pytest.mark.parametrize("profile", ["910b", "310p"])
def test_a_greedy_request_keeps_drafts_while_they_are_the_best_tokens(profile):
    target = torch.eye(VOCAB)[[9, 5, 2, 0]]
    out = judge(profile, [[9, 5, 2], [], [9, 4, 2], [1]], target, [0.0] * 4)
    assert out.accepted.tolist() == [3, 0, 1, 0]
    assert (out.tokens[2, :2].tolist(), out.tokens[3, 0]) == ([9, 5], 9)


@pytest.mark.parametrize("profile", ["910b", "310p"])
def test_a_draft_outside_the_vocabulary_or_a_row_of_nan_reads_nothing_outside(profile):
    target = torch.eye(VOCAB)[[VOCAB - 1] * 4] * 99
    assert judge(profile, [[VOCAB], [10**6]], target, [1.0, 0.0]).accepted.tolist() == [0, 0]
    assert 0 <= judge(profile, [[1]], target * torch.nan, [0.0]).tokens[0, 0] < VOCAB


@pytest.mark.parametrize("profile", ["910b", "310p"])
def test_a_placeholder_or_a_banned_draft_is_rejected(profile):
    target = torch.eye(VOCAB)[[0] * 4].log()
    out = judge(profile, [[0, 0, 0], [0, -1, 0], [0, 0, 5]], target, [1.0] * 3)
    assert out.accepted.tolist() == [3, 1, 2]


@pytest.mark.parametrize("drawn", [False, True])
def test_drafts_pass_as_often_as_the_models_agree(drawn):
    target, draft = torch.zeros(2, STEPS + 1, VOCAB)
    target[:, 7], draft[:, 7] = 2.5, 3.5
    chance = float(target.softmax(-1)[0, 7] / (draft.softmax(-1)[0, 7] if drawn else 1))
    out = judge("310p", [[7] * 3] * 20_000, target, [1.0] * 20_000, draft if drawn else None)
    for count in (1, 2, 3):
        assert (out.accepted >= count).sum().item() / 20_000 == pytest.approx(
            chance**count, abs=0.012
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("drawn", [False, True])
def test_both_back_ends_give_the_same_verdict(drawn, dtype):
    target, draft = torch.randn(2, STEPS + 1, VOCAB)
    target[:, 7] = draft[:, 7] = 3
    proposals = [[7] * (request % 4) for request in range(50)]
    temperatures = [float(request % 5 > 0) for request in range(50)]
    kernel, plain = (
        judge(profile, proposals, target.to(dtype), temperatures, draft if drawn else None)
        for profile in ("910b", "310p")
    )
    assert torch.equal(kernel.accepted, plain.accepted)
    rejected = (kernel.accepted < torch.arange(50) % 4) & (torch.tensor(temperatures) > 0)
    assert rejected.any()
    torch.testing.assert_close(kernel.target_lse[rejected], plain.target_lse[rejected])
    torch.testing.assert_close(kernel.draft_lse[rejected], plain.draft_lse[rejected])
