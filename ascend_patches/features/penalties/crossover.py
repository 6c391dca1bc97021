"""Measures the share of the vocabulary at which the dense penalties sweep beats the sparse one."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from ascend_patches.core import runtime
from ascend_patches.device.timing import median_microseconds
from ascend_patches.features.history.slots import Histories
from ascend_patches.features.penalties.v2_ops import OPERATION, SlotPenalties
from ascend_patches.harness import scenarios

_SHARES = [2.0**-power for power in range(9, 1, -1)]
_ROWS_PER_REQUEST = 2


@dataclass(frozen=True)
class Crossover:
    sparse_share: float
    dense_us: float
    sparse_us: dict[int, float]  # by the number of distinct tokens


def measure(
    device: torch.device, vocab: int = scenarios.VOCAB, requests: int = 128, repeats: int = 50
) -> Crossover | None:
    if runtime.backend_of(OPERATION) != "triton":
        return None
    if device.type == "cpu":
        vocab, requests = min(vocab, 16_384), 1
    # Scattered over the whole vocabulary: the sparse kernel's worst case.
    order = torch.randperm(vocab, generator=torch.Generator().manual_seed(0))[: vocab // 4]
    histories = ((order.to(device) + torch.arange(requests, device=device)[:, None]) % vocab).int()
    time = partial(_time, histories, vocab, repeats)
    dense = time(vocab // 4, 0.0)
    if runtime.backend_of(OPERATION) != "triton":
        return None  # the kernel did not compile
    sparse: dict[int, float] = {}
    for share in _SHARES:
        distinct = int(vocab * share)
        sparse[distinct] = time(distinct, 2 * _SHARES[-1])
        if sparse[distinct] > dense:
            break
    # A scatter's time only grows; a dip is noise.
    times = np.maximum.accumulate(list(sparse.values()))
    return Crossover(float(np.interp(dense, times, list(sparse))) / vocab, dense, sparse)


def _time(
    histories: torch.Tensor, vocab: int, repeats: int, distinct: int, sparse_share: float
) -> float:
    requests, device = len(histories), histories.device

    def ints(values: torch.Tensor) -> torch.Tensor:
        return values.to(device, torch.int32)

    lengths = ints(torch.full((requests,), distinct))
    tables = (histories.new_zeros(requests, width) for width in (-(-vocab // 32), vocab))
    penalties = SlotPenalties(
        Histories(histories, lengths), next(tables), next(tables), sparse_share
    )
    penalties.set_strengths(*(np.full(requests, value) for value in (1.1, 0.1, 0.1)))
    penalties.admit(range(requests), lengths // 2)
    rows = torch.arange(requests * _ROWS_PER_REQUEST)
    slots, depths = ints(rows // _ROWS_PER_REQUEST), ints(rows % _ROWS_PER_REQUEST)
    step = (slots, ints(rows), depths)
    logits = torch.ones(len(rows), vocab, device=device)
    return median_microseconds(
        lambda: penalties.apply(logits, step, requests), device, repeats=repeats
    )
