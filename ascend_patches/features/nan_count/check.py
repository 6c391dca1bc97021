from collections.abc import Iterator
from functools import partial

import torch

from ascend_patches.harness import audits, scenarios
from ascend_patches.harness.checks import (
    REPEATS,
    Case,
    Check,
    Model,
    Workload,
    assert_runs,
    float_dtypes,
)


def _count(logits: torch.Tensor) -> torch.Tensor:
    from vllm.v1.worker.gpu.metrics.logits import get_num_nans

    return get_num_nans(logits)


def _compare(
    device: torch.device, rows: int, vocab: int, dtype: torch.dtype, repeats: int = 1
) -> None:
    """The first row and the last are guards, which must not be counted."""
    guarded = torch.full((rows + 2, vocab), torch.nan, dtype=dtype)
    logits = guarded[1:-1].copy_(torch.randn(rows, vocab))
    logits[0::4, 0] = logits[0::4, -1] = logits[1::4] = torch.nan
    logits[2::4, 0], logits[2::4, -1] = torch.inf, -torch.inf
    on_device = guarded.to(device)[1:-1]
    assert_runs([[_count(on_device)] for _ in range(repeats)], [logits.isnan().sum(1)])


def _cases(device: torch.device) -> Iterator[Case]:
    compare, rows = partial(_compare, device), scenarios.production_requests(device)
    for dtype in float_dtypes():
        yield Case(f"edges and infinities, {dtype}", partial(compare, 4, 5001, dtype))
    for count, vocab in ((rows, scenarios.VOCAB), (65_536, 100)):
        yield Case(f"{count:,} rows of {vocab:,}", partial(compare, count, vocab, torch.float32))


def _trial(model: Model) -> None:
    for dtype in {torch.float32, model.dtype}:
        _compare(model.device, 4, model.vocab, dtype, REPEATS)


def _workload(model: Model) -> Workload:
    logits = torch.randn(model.requests, model.vocab, device=model.device)
    return Workload(f"{len(logits)} rows", partial(_count, logits))


def _audit(call: audits.Call, number: int, logits: torch.Tensor) -> audits.Comparison:
    start = number % max(len(logits), 1)
    copies = (
        audits.download(x[start : start + audits.ROWS], logits.device) for x in (logits, call())
    )
    return audits.later(
        lambda rows, counts: int((rows.isnan().sum(1) != counts).sum()), logits.device, *copies
    )


CHECKS = {
    "v2_libdevice": Check(
        _cases, _workload, compare=_trial, when={"v2", "nans"}, auditors={"v2:get_num_nans": _audit}
    )
}
