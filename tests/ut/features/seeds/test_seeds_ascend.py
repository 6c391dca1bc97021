"""A request with a seed gives the same tokens whatever else is in its batch."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1Driver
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


def tokens_around_a_preemption(others):
    """Also the number of host generators that are held while it is out, and once all have ended."""
    from ascend_patches.features.seeds import host_generators

    def seeded(seed):
        return Request(temperature=1.0, seed=seed)

    driver, logits = V1Driver([seeded(7)], VOCAB), torch.zeros(1, VOCAB)
    ours, tokens = driver.states[0], [driver.sample(logits.clone()) for _ in range(3)]
    for seed in range(others):
        driver.replace(0, seeded(100 + seed))
        driver.sample(logits.clone())
    driver.replace(0, Request())
    held = [len(host_generators._pairs)]
    driver.batch.remove_request(driver.states[0].req_id)
    driver.batch.add_request(ours)
    driver.advance([[]])
    tokens += [driver.sample(logits.clone()) for _ in range(3)]
    driver.replace(0, Request())
    del ours
    return tokens, [*held, len(host_generators._pairs)]


@pytest.mark.vllm_ascend(">=0.26,<0.27")
def test_a_preempted_request_keeps_its_random_numbers_until_it_ends():
    alone, _ = on_patched_host("310p", tokens_around_a_preemption, 0)
    assert alone[:3] != alone[3:]
    assert on_patched_host("310p", tokens_around_a_preemption, 4200) == (alone, [1, 0])


def draws_on_the_host(known, chunks, count):
    """vllm-ascend 0.28 to 0.30 have no wheel. Their V2 sampler makes these two calls of V1's."""
    from vllm_ascend._310p.sample import sampler as release

    from ascend_patches.features.seeds.prefill_v2_310p import sample

    def draw(sampler, probs, batch):
        generators = release._prepare_cpu_generators_310p(sampler._source_generators)
        return int(release._random_sample_310p(probs, generators))

    sampler = SimpleNamespace(_source_generators={0: torch.Generator("cpu").manual_seed(7)})
    batch, tokens = SimpleNamespace(idx_mapping_np=[0], prefill_len_np=[known]), []
    for step in range(chunks + count - 1):
        batch.is_prefilling_np = np.array([step < chunks])
        tokens.append(sample(draw, sampler, torch.ones(1, 1000), batch))
    return tokens[-count:]


@pytest.mark.vllm_ascend(">=0.26,<0.31")
def test_a_v2_seed_that_draws_on_the_host_survives_a_long_prompt_and_a_preemption():
    whole = on_patched_host("310p", draws_on_the_host, 20, 1, 6)
    assert len(set(whole)) == 6
    assert on_patched_host("310p", draws_on_the_host, 20, 3, 6) == whole
    assert on_patched_host("310p", draws_on_the_host, 22, 2, 4) == whole[2:]
