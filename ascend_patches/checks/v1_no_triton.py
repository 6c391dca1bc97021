import random
from collections.abc import Iterator
from functools import partial

import torch

from ascend_patches.checks.base import Case, Check
from ascend_patches.checks.reference import Request
from ascend_patches.checks.v1_driver import V1DraftDriver


def _compare(count: int, vocab: int, temperature: float, device: torch.device) -> None:
    """Each row leaves one token possible, so sampling at random has one right answer too."""
    rng = random.Random(0)
    requests, targets, expected = [], [], []
    for index in range(count):
        wanted = [rng.randrange(vocab) for _ in range((2, 0, 3)[index % 3] + 1)]
        drafts = [token if rng.random() < 0.7 else (token + 1) % vocab for token in wanted[:-1]]
        agreed = next((n for n, draft in enumerate(drafts) if draft != wanted[n]), len(drafts))
        requests.append(Request([0], [], drafts))
        targets += wanted
        expected.append(wanted[: agreed + 1])
    logits = torch.full((len(targets), vocab), -torch.inf)
    logits[range(len(targets)), targets] = 0
    driver = V1DraftDriver(requests, vocab, device, temperature=temperature, top_k=5)
    output = driver.rejection_sampler(
        driver.spec_metadata, None, logits.to(device), driver.metadata
    )
    actual = [[token for token in row if token >= 0] for row in output.sampled_token_ids.tolist()]
    if actual != expected:
        raise AssertionError(f"sampled {actual[:8]}, not {expected[:8]}")


def _cases(device: torch.device) -> Iterator[Case]:
    for style, temperature in (("greedy", 0.0), ("random", 0.7)):
        for count, vocab in ((3, 100), (32, 151_936)):
            name = f"{style}, {count} requests, {vocab:,} ids"
            yield Case(name, partial(_compare, count, vocab, temperature, device))


CHECK = Check(_cases)
