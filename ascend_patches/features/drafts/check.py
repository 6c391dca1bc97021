"""Every row of the target model is the same, so a draft token's chance is known."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from ascend_patches.harness.checks import Case, Check, Workload
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.harness.v2 import V2Driver, v2_driver

_VOCAB, _DRAFT, _DRAFTS, _CHANCE = 16, 7, 3, 0.6
Make = Callable[[list[Request], int, torch.device], V1Driver | V2Driver]


def _step(
    make: Make, counts: list[int], device: torch.device, **options: Any
) -> Callable[[], list[list[int]]]:
    requests = [Request(drafts=[_DRAFT] * count, **options) for count in counts]
    driver = make(requests, _VOCAB, device)
    row = torch.full((_VOCAB,), (1 - _CHANCE) / (_VOCAB - 1))
    row[_DRAFT] = _CHANCE
    logits = row.log().repeat(driver.step_rows, 1).to(device)
    return lambda: driver.sample(logits.clone())


def _count_accepted(make: Make, device: torch.device) -> None:
    torch.manual_seed(0)
    np.random.seed(0)  # V2 draws its requests' seeds from here
    # Enough to tell the right rate from the releases' wrong ones, even in the interpreter.
    requests = 150 if device.type == "cpu" else 400
    sampled = _step(make, [_DRAFTS] * requests, device, temperature=1.0)()
    for count in range(1, _DRAFTS + 1):
        rate, chance = sum(len(tokens) > count for tokens in sampled) / requests, _CHANCE**count
        if abs(rate - chance) > 4.5 * math.sqrt(chance * (1 - chance) / requests):
            raise AssertionError(f"{rate:.0%} of requests kept {count} drafts, not {chance:.0%}")


def _keep_the_best(make: Make, device: torch.device) -> None:
    sampled = _step(make, [_DRAFTS] * 3, device)()
    torch.testing.assert_close(sampled, [[_DRAFT] * (_DRAFTS + 1)] * 3)


def _compare_with_alone(device: torch.device) -> None:
    steps = (_step(V1Driver, n, device, temperature=1.0, seed=7) for n in ([0], [0, 2]))
    alone, in_company = ([step()[0] for _ in range(16)] for step in steps)
    if alone != in_company:
        raise AssertionError(f"a seed gave {alone} alone, and {in_company} beside drafts")


def _acceptance_cases(make: Make, device: torch.device) -> Iterator[Case]:
    yield Case("how often three drafts are accepted", partial(_count_accepted, make, device))
    yield Case("greedy requests keep the best drafts", partial(_keep_the_best, make, device))


def _seed_cases(device: torch.device) -> Iterator[Case]:
    yield Case("a seeded request beside one with drafts", partial(_compare_with_alone, device))


def _workload(make: Make, device: torch.device) -> Workload:
    step = _step(make, [0, _DRAFTS] * 16, device, temperature=1.0, seed=0)
    return Workload("32 seeded requests, half with drafts", step)


CHECKS = {
    "v1_draft_acceptance": Check(
        partial(_acceptance_cases, V1Driver), partial(_workload, V1Driver)
    ),
    "v1_seeded_recovery": Check(_seed_cases, partial(_workload, V1Driver)),
    "v2_draft_acceptance": Check(
        partial(_acceptance_cases, v2_driver), partial(_workload, v2_driver)
    ),
}
