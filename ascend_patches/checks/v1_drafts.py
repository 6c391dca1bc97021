from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ascend_patches.checks import acceptance_rates as rates
from ascend_patches.checks.base import Case, Check, Workload
from ascend_patches.checks.reference import Request
from ascend_patches.checks.v1_driver import V1DraftDriver


def _driver(counts: list[int], device: torch.device) -> V1DraftDriver:
    requests = [Request([0], [], [rates.DRAFT] * count) for count in counts]
    return V1DraftDriver(requests, rates.VOCAB, device, temperature=1.0)


def _step(driver: V1DraftDriver) -> Any:
    logits = rates.logits(sum(len(r.drafts) + 1 for r in driver.requests), driver.device)
    if driver.spec_metadata is None:
        return driver.sampler(logits, driver.metadata).sampled_token_ids
    output = driver.rejection_sampler(driver.spec_metadata, None, logits, driver.metadata)
    return output.sampled_token_ids


def _count_accepted(device: torch.device) -> None:
    torch.manual_seed(0)
    sampled = _step(_driver([rates.DRAFTS] * rates.requests(device), device)).cpu()
    rates.assert_accepted_by_chance((sampled >= 0).sum(dim=1) - 1)


def _seeded_tokens(counts: list[int], device: torch.device) -> list[int]:
    driver = _driver(counts, device)
    driver.metadata.generators[0] = torch.Generator(device).manual_seed(7)
    return [int(_step(driver)[0, 0]) for _ in range(16)]


def _compare_with_alone(device: torch.device) -> None:
    alone, in_company = _seeded_tokens([0], device), _seeded_tokens([0, 2], device)
    if alone != in_company:
        raise AssertionError(f"a seed gave {alone} alone, and {in_company} beside drafts")


def _acceptance_cases(device: torch.device) -> Iterator[Case]:
    yield Case("how often three drafts are accepted", partial(_count_accepted, device))


def _seed_cases(device: torch.device) -> Iterator[Case]:
    yield Case("a seeded request beside one with drafts", partial(_compare_with_alone, device))


def _workload(device: torch.device) -> Workload:
    driver = _driver([0, 3] * 16, device)
    driver.metadata.generators.update({row: torch.Generator(device) for row in range(32)})
    return Workload("32 seeded requests, half with drafts", partial(_step, driver))


ACCEPTANCE_CHECK = Check(_acceptance_cases, _workload)
SEED_CHECK = Check(_seed_cases, _workload)
