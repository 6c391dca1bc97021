"""Sampling draws from the distribution that the request asked for, with drafts and without."""

import pytest
import torch

from ascend_patches.harness.request import Request
from ascend_patches.harness.v2 import v2_driver
from tests.support.patched_host import on_patched_host
from tests.support.sampling_paths import DRIVERS, EVERY_PATH, path

# One row a position: three drafts, and the bonus token.
LOGITS = torch.tensor(
    [
        [0.9, 0.4, 0.2, 0.1, 0.0, -0.1, -0.2, -0.3],
        [0.1, 1.7, 0.6, 0.5, 0.0, -0.1, -0.2, -0.3],
        [0.2, 0.1, 1.8, 0.0, 0.6, -0.1, -0.2, 0.5],
        [-0.2, 0.1, 0.0, 0.9, 0.5, 0.6, -0.1, -0.3],
    ]
)
VOCAB = LOGITS.shape[1]
DRAFT_MODEL = (LOGITS[:3] + 1.5 * torch.eye(3, VOCAB).roll(1, dims=1)).softmax(dim=-1)
TEMPERATURE = 0.7
REQUESTS = 300
SIGNIFICANCE = 1e-3
PLAIN = {}
FILTERED = {"top_k": 4, "top_p": 0.8}

# These requests have seeds, so that patch would take them from the acceptance kernel.
SEEDS_APART = ["v2_seeded_drafts"]


def reference(logits, top_k=VOCAB, top_p=1.0):
    weights = (logits.double() / TEMPERATURE).exp()
    ranked = weights.argsort(descending=True)[:top_k]
    kept = torch.zeros_like(weights)
    for token in ranked:
        if kept.sum() < top_p * weights[ranked].sum():
            kept[token] = weights[token]
    return kept / kept.sum()


def draw(runner, drafter, options):
    drafts = {
        None: [[]] * REQUESTS,
        "fixed": [[0, 1, 2]] * REQUESTS,
        "random": DRAFT_MODEL.multinomial(REQUESTS, replacement=True).T.tolist(),
    }[drafter]
    requests = [
        Request(drafts=own, temperature=TEMPERATURE, seed=seed, **options)
        for seed, own in enumerate(drafts)
    ]
    scores = None
    if drafter == "random" and runner == "v1":
        scores = DRAFT_MODEL.repeat(REQUESTS, 1)
    elif drafter == "random":
        scores = DRAFT_MODEL.log().repeat(REQUESTS, 1, 1)
    logits = LOGITS[: requests[0].rows].repeat(REQUESTS, 1)
    return DRIVERS[runner](requests, VOCAB).sample(logits, scores)


def p_value(samples, options):
    """Pearson's test over all positions. Whatever came before, a token follows its own row."""
    statistic, freedom = 0.0, 0
    for position, logits in enumerate(LOGITS):
        tokens = [sample[position] for sample in samples if len(sample) > position]
        if not tokens:
            continue
        seen = torch.tensor(tokens).bincount(minlength=VOCAB)
        expected = reference(logits, **options) * len(tokens)
        if seen[expected == 0].any():
            return 0.0
        statistic += ((seen - expected) ** 2 / expected)[expected > 0].sum()
        freedom += (expected > 0).sum() - 1
    return torch.special.gammaincc(freedom / 2, statistic / 2).item()


@pytest.mark.parametrize("options", [PLAIN, FILTERED], ids=["plain", "filtered"])
@pytest.mark.parametrize("drafter", [None, "fixed"])
@pytest.mark.parametrize(("runner", "profile"), EVERY_PATH)
def test_tokens_follow_the_reference(runner, profile, drafter, options):
    samples = on_patched_host(profile, draw, runner, drafter, options, without=SEEDS_APART)
    assert max(map(len, samples)) == (4 if drafter else 1)
    assert p_value(samples, options) > SIGNIFICANCE


@pytest.mark.parametrize(
    ("runner", "profile"),
    [path("v1", "910b", releases=">=0.26"), path("v2", "910b", releases=">=0.25,<0.27")],
)
def test_tokens_follow_the_reference_when_the_drafts_were_drawn_at_random(runner, profile):
    samples = on_patched_host(profile, draw, runner, "random", PLAIN)
    assert p_value(samples, PLAIN) > SIGNIFICANCE


@pytest.mark.parametrize(
    ("runner", "profile"),
    [
        path("v1", "910b", releases="<0.18"),
        path("v1", "310p", releases="<0.18"),
        path("v2", "910b", releases=">=0.25,<0.27"),
    ],
)
def test_without_its_patch_the_release_accepts_too_many_drafts(runner, profile):
    without = [f"{runner}_draft_acceptance", *SEEDS_APART]
    samples = on_patched_host(profile, draw, runner, "fixed", PLAIN, without=without)
    first_accepted = sum(sample[0] == 0 for sample in samples) / REQUESTS
    assert first_accepted > reference(LOGITS[0])[0] + 0.15
    assert p_value(samples, PLAIN) < 1e-9


@pytest.mark.parametrize(
    ("runner", "profile"),
    [
        path("v1", "910b", releases="<0.14"),
        path("v1", "910b", releases=">=0.26"),
        path("v1", "310p"),
    ],
)
def test_without_its_patch_the_release_draws_tokens_that_top_p_should_cut(runner, profile):
    samples = on_patched_host(profile, draw, runner, None, FILTERED, without=["v1_top_k_top_p"])
    assert any(reference(LOGITS[0], **FILTERED)[token] == 0 for (token,) in samples)


def share_of_the_drafters_second_choice(requests):
    """A drafter draws with the request's own seed, at the target row's position."""
    from vllm_ascend.worker.v2.sample.gumbel import gumbel_sample

    slots = torch.arange(requests, dtype=torch.int32)
    draft_logits = torch.tensor([0.55, 0.449, 0.001]).log().repeat(requests, 1)
    seeds, positions = slots.long(), torch.zeros(requests, dtype=torch.int64)
    drafts = gumbel_sample(draft_logits, slots, torch.ones(requests), seeds, positions, False)
    batch = v2_driver(
        [
            Request(drafts=[draft], temperature=1.0, seed=n)
            for n, draft in enumerate(drafts.tolist())
        ],
        vocab=3,
    )
    logits = torch.tensor([0.001, 0.7, 0.299]).log().repeat(batch.step_rows, 1)
    return sum(tokens[0] == 1 for tokens in batch.sample(logits, draft_logits[:, None])) / requests


@pytest.mark.vllm_ascend(">=0.25,<0.27")
def test_a_rejected_drafts_replacement_is_not_drawn_with_the_drafts_noise():
    # With the draft's noise the share is about 0.6.
    share = on_patched_host("910b", share_of_the_drafters_second_choice, 400)
    assert share == pytest.approx(0.7, abs=0.05)
