import random
from collections.abc import Iterator
from functools import partial

import torch

from ascend_patches.harness.checks import Case, Check
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1Driver


def _compare(count: int, vocab: int, temperature: float, device: torch.device) -> None:
    """Each row leaves one token possible, so sampling at random has one right answer too."""
    rng = random.Random(0)
    requests, targets, expected = [], [], []
    for index in range(count):
        wanted = [rng.randrange(vocab) for _ in range((2, 0, 3)[index % 3] + 1)]
        drafts = [token if rng.random() < 0.7 else (token + 1) % vocab for token in wanted[:-1]]
        agreed = next((n for n, draft in enumerate(drafts) if draft != wanted[n]), len(drafts))
        requests.append(Request([0], [], drafts, temperature=temperature, top_k=5))
        targets += wanted
        expected.append(wanted[: agreed + 1])
    logits = torch.full((len(targets), vocab), -torch.inf)
    logits[range(len(targets)), targets] = 0
    actual = V1Driver(requests, vocab, device).sample(logits.to(device))
    if actual != expected:
        raise AssertionError(f"sampled {actual[:8]}, not {expected[:8]}")


def _cases(device: torch.device) -> Iterator[Case]:
    for style, temperature in (("greedy", 0.0), ("random", 0.7)):
        for count, vocab in ((3, 100), (32, 151_936)):
            name = f"{style}, {count} requests, {vocab:,} ids"
            yield Case(name, partial(_compare, count, vocab, temperature, device))


CHECKS = {"v1_no_triton": Check(_cases)}
