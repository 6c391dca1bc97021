"""The batches on which the self-check tries penalties and bad words."""

import random
from collections.abc import Callable, Iterable

import torch

from ascend_patches.core import runtime
from ascend_patches.harness import scenarios
from ascend_patches.harness.checks import Workload
from ascend_patches.harness.driver import Driver
from ascend_patches.harness.probe import REPEATS, Model
from ascend_patches.harness.request import Request
from ascend_patches.harness.v2 import V2Driver

_SHORTEST = 64
_TIMED_REQUESTS = 32


def assert_repeats(
    run: Callable[[], Iterable[torch.Tensor]],
    expected: Iterable[torch.Tensor],
    device: torch.device,
    ulps: float = 2,
    repeats: int = REPEATS,
) -> None:
    """Compare on the device, which is quick, and wait only after the last launch."""
    right = [tensor.to(device) for tensor in expected]
    wrong = []
    for _ in range(repeats):
        wrong.append(sum(misses(*pair, ulps) for pair in zip(run(), right, strict=True)))
    for number, count in enumerate(map(int, wrong), 1):
        if count:
            raise AssertionError(f"{count} values differ from the reference in run {number}")


def misses(actual: torch.Tensor, expected: torch.Tensor, ulps: float) -> torch.Tensor:
    slack = max(ulps * torch.finfo(actual.dtype).eps, 1e-5) if actual.is_floating_point() else 0
    actual, expected = actual.float(), expected.float()
    near = (actual - expected).abs() <= slack * (1 + expected.abs().clamp(max=3e38))
    return (~(near | (actual == expected))).float().sum()


def _driver(kind: type[Driver], requests: list[Request], model: Model) -> Driver:
    # The V2 kernels are compiled for the width of the histories.
    width = max(model.max_length, _SHORTEST) if issubclass(kind, V2Driver) else None
    return kind(requests, model.vocab, model.device, max_length=width)


def compare(
    kind: type[Driver],
    make_request: scenarios.MakeRequest,
    reference: scenarios.Reference,
    model: Model,
) -> None:
    """Several requests join at once, one of them long and one with no options. Then they grow."""
    rng, room = random.Random(0), max(model.max_length, _SHORTEST) - 32
    counts = (2, 1) if model.device.type == "cpu" else (2, 0, 3, 1, 1)
    requests = [make_request(rng, model.vocab, min(200, room), 8, count) for count in counts]
    dense = int(model.vocab * runtime.profile.tiling.sparse_share * 1.1) + 100
    requests[0].prompt = rng.sample(range(model.vocab), min(dense, room, model.vocab))
    requests.insert(1, Request([0], [0], [0]))
    driver = _driver(kind, requests, model)
    # Some V2 samplers keep the model's dtype.
    dtypes = (torch.float32, model.dtype if isinstance(driver, V2Driver) else torch.float32)
    for number, dtype in enumerate(dtypes):
        _compare_step(driver, reference, dtype, 1 if number else REPEATS)
        driver.advance([scenarios.tokens(rng, 2, model.vocab) for _ in requests])


def _compare_step(
    driver: Driver, reference: scenarios.Reference, dtype: torch.dtype, repeats: int
) -> None:
    """The first row, the last row and the padding are guards, which nothing may write."""
    rows, vocab = driver.rows(), driver.vocab
    values = torch.randn(vocab + -vocab % 64, generator=torch.Generator().manual_seed(0)) * 4
    expected = (values + torch.arange(len(rows) + 2)[:, None] / 8).to(dtype)
    before = expected.to(driver.device, copy=True)
    expected[1:-1, :vocab] = reference(expected[1:-1, :vocab], rows)

    def run() -> list[torch.Tensor]:
        logits = before.clone()
        driver.process(logits[1:-1, :vocab])
        return [logits]

    assert_repeats(run, [expected], driver.device, repeats=repeats)


def workload(kind: type[Driver], make_request: scenarios.MakeRequest, model: Model) -> Workload:
    rng, length = random.Random(0), min(max(model.max_length, _SHORTEST) - 32, 1024)
    drafts = 2 * ("drafts" in model.uses)
    requests = [
        make_request(rng, model.vocab, length // 2, length // 2, drafts)
        for _ in range(_TIMED_REQUESTS)
    ]
    driver = _driver(kind, requests, model)
    logits = torch.zeros(len(driver.rows()), model.vocab, device=model.device)
    return Workload(
        f"{len(requests)} requests",
        lambda: driver.process(logits),
        lambda: driver.advance([scenarios.tokens(rng, 1, model.vocab) for _ in requests]),
    )
