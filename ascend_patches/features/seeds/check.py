from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ascend_patches.device.timing import synchronize
from ascend_patches.harness import scenarios, worker
from ascend_patches.harness.checks import Case, Check, Workload


def _random_sample(probs: torch.Tensor, generators: dict[int, torch.Generator]) -> Any:
    on_310p = "vllm_ascend._310p.sample.sampler:_random_sample_310p"
    draw = worker.class_in_use("vllm_ascend.sample.sampler:random_sample", None, on_310p)
    return draw(probs, generators)


def _draws(device: torch.device, *, racing: bool) -> torch.Tensor:
    """While the main stream is busy, the side stream runs ahead to the next step's noise."""
    generators = {row: torch.Generator(device).manual_seed(row) for row in range(4)}
    busywork = torch.ones(scenarios.production_requests(device), scenarios.VOCAB, device=device)
    tokens = []
    for _ in range(16):
        for _ in range(20 if racing else 0):
            busywork.sqrt_()
        tokens.append(_random_sample(torch.ones(4, 5000, device=device), generators))
        if not racing:
            synchronize(device)
    return torch.stack(tokens).cpu()


def _compare(device: torch.device) -> None:
    torch.testing.assert_close(_draws(device, racing=True), _draws(device, racing=False))


def _tokens(rows: list[int | None], device: torch.device) -> list[int]:
    """`rows` says where the request is in each step's batch, if it is there at all."""
    generator, tokens = torch.Generator(device).manual_seed(7), []
    for row in rows:
        generators = {} if row is None else {row: generator}
        sampled = _random_sample(torch.ones(3, 1000, device=device), generators)
        tokens += [] if row is None else [int(sampled[row])]
    return tokens


def _compare_rows(rows: list[int | None], device: torch.device) -> None:
    actual = _tokens(rows, device)
    expected = _tokens([0] * len(actual), device)
    if actual != expected:
        raise AssertionError(f"a seed gave {actual}, and {expected} when left in one row")


def _seed_cases(device: torch.device) -> Iterator[Case]:
    yield Case("a request that changes rows", partial(_compare_rows, [2, 2, 1, 0], device))
    yield Case("a request that sits out a step", partial(_compare_rows, [0, 0, None, 0], device))


def _workload(device: torch.device) -> Workload:
    probs = torch.ones(scenarios.production_requests(device), scenarios.VOCAB, device=device)
    return Workload(f"{len(probs)} rows", lambda: _random_sample(probs.clone(), {}))


CHECKS = {
    "v1_noise_stream": Check(
        lambda device: [Case("draws queued behind other work", partial(_compare, device))],
        _workload,
    ),
    "v1_seeded_310p": Check(_seed_cases),
}
