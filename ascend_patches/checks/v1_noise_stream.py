import importlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ascend_patches.checks import machine, scenarios
from ascend_patches.checks.base import Case, Check, Workload


def _random_sample(probs: torch.Tensor, generators: dict[int, torch.Generator]) -> Any:
    shared = importlib.import_module("vllm_ascend.sample.sampler").random_sample
    return machine.on_this_chip("sampler:_random_sample_310p", shared)(probs, generators)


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
            machine.synchronize(device)
    return torch.stack(tokens).cpu()


def _compare(device: torch.device) -> None:
    torch.testing.assert_close(_draws(device, racing=True), _draws(device, racing=False))


def _cases(device: torch.device) -> Iterator[Case]:
    yield Case("draws queued behind other work", partial(_compare, device))


def _workload(device: torch.device) -> Workload:
    probs = torch.ones(scenarios.production_requests(device), scenarios.VOCAB, device=device)
    return Workload(f"{len(probs)} rows", lambda: _random_sample(probs.clone(), {}))


CHECK = Check(_cases, _workload)
