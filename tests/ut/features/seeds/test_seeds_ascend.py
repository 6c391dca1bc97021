"""A request with a seed gives the same tokens whatever else is in its batch."""

import pytest
import torch

from ascend_patches.harness.request import Request
from tests.support.patched_host import on_patched_host
from tests.support.sampling_paths import DRIVERS, EVERY_PATH, path

VOCAB = 64
STEPS = 6
ABSENT = None
# For each step, the draft counts of the requests in front of ours; or ours is not scheduled.
COMPANY = {
    "alone": [[]] * STEPS,
    "drafting": [[3]] * STEPS,
    "changing": [[0, 0], [0], [0], [], [0] * 9, [0]],
    "preempting": [[], [], ABSENT, [], [], [], []],
}


def generate(runner, company, drafts):
    torch.manual_seed(len(company))  # what requests without a seed draw from
    scores = torch.Generator().manual_seed(0)
    generator = torch.Generator().manual_seed(7)  # V1 keeps it with the request
    ours = Request(drafts=drafts, temperature=0.9, top_k=40, top_p=0.95, seed=7)
    sampler_of = DRIVERS[runner]
    for counts in COMPANY[company]:
        if counts is ABSENT:
            sampler_of([Request(temperature=1.0)], VOCAB).sample(torch.randn(1, VOCAB))
            continue
        others = [Request(drafts=[1, 2, 3][:count], temperature=1.0) for count in counts]
        batch = sampler_of([*others, ours], VOCAB)
        if runner == "v1":
            batch.metadata.generators[len(others)] = generator
        elif hasattr(batch.sampler, "_source_generators"):  # and so does V2 on the 310P
            batch.sampler._source_generators[batch.input_batch.idx_mapping_np[-1]] = generator
        logits = torch.randn(batch.step_rows, VOCAB)
        logits[-ours.rows :] = torch.randn(ours.rows, VOCAB, generator=scores)
        logits[-ours.rows :, drafts] = 4.0  # so that some drafts pass
        ours.output = ours.output + batch.sample(logits)[-1]
    return ours.output


def companies_that_change_the_tokens(runner, drafts):
    alone, *others = (generate(runner, company, drafts) for company in COMPANY)
    return {name for name, tokens in zip([*COMPANY][1:], others, strict=True) if tokens != alone}


@pytest.mark.parametrize("drafts", [[], [5, 6]], ids=["no_drafts", "drafts"])
@pytest.mark.parametrize(("runner", "profile"), EVERY_PATH)
def test_a_seed_gives_the_same_tokens_in_any_company(runner, profile, drafts):
    assert not on_patched_host(profile, companies_that_change_the_tokens, runner, drafts)


@pytest.mark.parametrize(
    ("runner", "profile", "patch", "company"),
    [
        path("v1", "910b", "v1_seeded_recovery", "drafting"),
        path("v1", "310p", "v1_seeded_recovery", "drafting", releases=">=0.21,<0.26"),
        path("v1", "310p", "v1_seeded_310p", "changing", releases=">=0.18,<0.26"),
        path("v1", "310p", "v1_seeded_310p", "preempting", releases=">=0.26"),
    ],
)
def test_without_its_patch_company_changes_the_tokens(runner, profile, patch, company):
    changed = on_patched_host(
        profile, companies_that_change_the_tokens, runner, [], without=[patch]
    )
    assert company in changed
