"""The batches that penalties and bad words are checked on, from the edges to production size."""

import random
from collections.abc import Callable, Iterator
from functools import partial

import torch

from ascend_patches.harness.checks import Case, Workload, assert_close
from ascend_patches.harness.driver import Driver
from ascend_patches.harness.request import Request, Row

MakeDriver = Callable[[list[Request], int, torch.device], Driver]
Reference = Callable[[torch.Tensor, list[Row]], torch.Tensor]
MakeRequest = Callable[[random.Random, int, int, int, int], Request]
VOCAB = 151_936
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


def compare(driver: Driver, reference: Reference, dtype: torch.dtype, padding: int = 0) -> None:
    rows = driver.rows()
    generator = torch.Generator().manual_seed(len(rows))
    before = (torch.randn(len(rows), driver.vocab + padding, generator=generator) * 4).to(dtype)
    before[:, 1], before[:, 2] = -torch.inf, torch.nan
    padded = before.to(driver.device, copy=True)
    driver.process(padded[:, : driver.vocab])
    before[:, : driver.vocab] = reference(before[:, : driver.vocab], rows)
    for actual, expected in zip(padded.split(64), before.split(64), strict=True):
        assert_close(actual, expected)


def cases(
    make_driver: MakeDriver,
    make_request: MakeRequest,
    reference: Reference,
    dtypes: list[torch.dtype],
    device: torch.device,
) -> Iterator[Case]:
    def once(count: int, vocab: int, *lengths: int, dtype: torch.dtype = torch.float32) -> None:
        rng = random.Random(0)
        requests = [make_request(rng, vocab, *lengths) for _ in range(count)]
        compare(make_driver(requests, vocab, device), reference, dtype, padding=-vocab % 64)

    def strays() -> None:
        rng = random.Random(1)
        requests = [make_request(rng, 100, 6, 6, 2) for _ in range(3)] + [Request([3], [4], [5])]
        requests[1].prompt += [-1, 100, 10**6]
        requests[1].output[:0] = [-1, 100, 10**6]
        requests[2].drafts = [100, -1, 7]
        requests[2].bad_words += [[100]] if requests[2].bad_words else []
        compare(make_driver(requests, 100, device), reference, torch.float32)

    def serving() -> None:
        rng = random.Random(2)
        driver = make_driver([make_request(rng, 300, 20, 0, n) for n in (2, 0, 3)], 300, device)
        for step in range(20 if device.type != "cpu" else 6):
            compare(driver, reference, torch.float32)
            for request in driver.requests:
                request.drafts = tokens(rng, rng.randint(0, 3), 300)
            driver.advance([tokens(rng, rng.randint(1, 4), 300) for _ in driver.requests])
            if step % 3 == 2:
                fresh = make_request(rng, 300, 9, 2, 1) if step % 2 else Request([5], [], [6])
                driver.replace(rng.randrange(3), fresh)

    for dtype in dtypes:
        yield Case(
            f"odd vocabulary, padded rows, {dtype}", partial(once, 2, 1001, 9, 5, 2, dtype=dtype)
        )
    yield Case("ids outside the vocabulary", strays)
    yield Case("requests that grow, finish and join", serving)
    yield Case("a history of 16,384 tokens", partial(once, 1, 32_000, 8192, 8192, 1))
    count = production_requests(device)
    yield Case(
        f"{count} requests, 3 drafts, {VOCAB:,} ids", partial(once, count, VOCAB, 1024, 256, 3)
    )
    if device.type != "cpu":
        yield Case(f"4,096 rows of {VOCAB:,} ids", partial(once, 512, VOCAB, 16, 16, 7))


def production_requests(device: torch.device) -> int:
    """Triton's interpreter would take minutes over a full batch."""
    return 4 if device.type == "cpu" else 256


def workload(
    make_driver: MakeDriver, make_request: MakeRequest, drafts: int, device: torch.device
) -> Workload:
    rng, count = random.Random(0), production_requests(device)
    requests = [make_request(rng, VOCAB, 1024, 256, drafts) for _ in range(count)]
    driver = make_driver(requests, VOCAB, device)
    logits = torch.randn(len(driver.rows()), VOCAB, device=device)
    return Workload(
        f"{count} requests, {drafts} drafts, 1,280 tokens",
        lambda: driver.process(logits),
        lambda: driver.advance([tokens(rng, 1, VOCAB) for _ in requests]),
    )
