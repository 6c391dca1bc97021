"""Random requests, and one step of a driver held against a reference."""

import random
from collections.abc import Callable

import torch

from ascend_patches.harness.checks import VOCAB as VOCAB
from ascend_patches.harness.checks import assert_runs
from ascend_patches.harness.checks import production_requests as production_requests
from ascend_patches.harness.driver import Driver
from ascend_patches.harness.request import Request, Row

Reference = Callable[[torch.Tensor, list[Row]], torch.Tensor]
# No multiple of any block, and just long enough for the step's kernels.
SMALL_VOCAB = 4201


def tokens(rng: random.Random, count: int, vocab: int) -> list[int]:
    """Long-tailed, as in text: small ids recur, and large ones are rare."""
    return [int(vocab ** rng.random()) - 1 for _ in range(count)]


def penalised(rng: random.Random, vocab: int, prompt: int, output: int, drafts: int) -> Request:
    history = (tokens(rng, count, vocab) for count in (prompt, output, drafts))
    request = Request(next(history), next(history), next(history))
    request.repetition_penalty, request.presence_penalty = rng.uniform(0.5, 2), rng.uniform(-2, 2)
    request.frequency_penalty = rng.uniform(-0.2, 2)
    return request


def censored(rng: random.Random, vocab: int, prompt: int, output: int, drafts: int) -> Request:
    history = (tokens(rng, count, vocab) for count in (prompt, output, drafts))
    request = Request(next(history), next(history), next(history))
    request.bad_words = [tokens(rng, rng.randint(1, 4), vocab) for _ in range(64 - drafts - 1)]
    for depth in range(drafts + 1):
        said = request.output + request.drafts[:depth]
        request.bad_words.append([*said[-rng.randint(1, 6) :], rng.randrange(vocab)])
    return request


def compare(
    driver: Driver,
    reference: Reference,
    dtype: torch.dtype,
    padding: int = 0,
    repeats: int = 1,
    finite: bool = False,
) -> None:
    """The first row, the last row and the padding are guards, which nothing may write."""
    rows, vocab = driver.rows(), driver.vocab
    generator = torch.Generator().manual_seed(len(rows))
    logits = (torch.randn(len(rows) + 2, vocab + padding, generator=generator) * 4).to(dtype)
    if not finite:
        logits[:, 1], logits[:, 2] = -torch.inf, torch.nan
    runs = [logits.to(driver.device, copy=True) for _ in range(repeats)]
    for run in runs:
        driver.process(run[1:-1, :vocab])
    logits[1:-1, :vocab] = reference(logits[1:-1, :vocab], rows)
    # In parts, since a comparison makes several copies.
    assert_runs([run.split(64) for run in runs], logits.split(64))
