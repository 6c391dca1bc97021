from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ascend_patches.checks import acceptance_rates as rates
from ascend_patches.checks.base import Case, Check, Step, Workload


def _step(requests: int, temperature: float, device: torch.device) -> Step:
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler

    width = rates.DRAFTS + 1
    slots = torch.arange(requests, dtype=torch.int32, device=device)
    local = torch.arange(width, dtype=torch.int32, device=device).repeat(requests)
    return partial(
        rejection_sampler.rejection_sample,
        rates.logits(requests * width, device),
        None,
        torch.full_like(local, rates.DRAFT),
        torch.arange(requests + 1, dtype=torch.int32, device=device) * width,
        local.long() + 100,
        slots,
        slots.repeat_interleave(width),
        local,
        torch.full((requests,), temperature, device=device),
        slots.long(),
        rates.DRAFTS,
    )


def _count_accepted(device: torch.device) -> None:
    result: Any = _step(rates.requests(device), 1.0, device)()
    rates.assert_accepted_by_chance(result[1].cpu() - 1)


def _greedy(device: torch.device) -> None:
    result: Any = _step(3, 0.0, device)()
    torch.testing.assert_close(result[0].cpu(), torch.full((3, rates.DRAFTS + 1), rates.DRAFT))


def _cases(device: torch.device) -> Iterator[Case]:
    yield Case("how often three drafts are accepted", partial(_count_accepted, device))
    yield Case("greedy requests keep the best drafts", partial(_greedy, device))


def _workload(device: torch.device) -> Workload:
    return Workload("32 requests, 3 drafts", _step(32, 1.0, device))


CHECK = Check(_cases, _workload)
