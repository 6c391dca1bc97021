from collections.abc import Iterator
from functools import partial

import torch

from ascend_patches.harness import scenarios
from ascend_patches.harness.checks import Case, Check, Workload, float_dtypes


def count(logits: torch.Tensor) -> torch.Tensor:
    from vllm.v1.worker.gpu.metrics.logits import get_num_nans

    return get_num_nans(logits)


def _compare(rows: int, vocab: int, dtype: torch.dtype, device: torch.device) -> None:
    logits = torch.randn(rows, vocab).to(dtype)
    logits[0::4, 0] = logits[0::4, -1] = logits[1::4] = torch.nan
    logits[2::4, 0], logits[2::4, -1] = torch.inf, -torch.inf
    torch.testing.assert_close(count(logits.to(device)).cpu(), logits.isnan().sum(1).int())


def _cases(device: torch.device) -> Iterator[Case]:
    for dtype in float_dtypes():
        yield Case(f"edges and infinities, {dtype}", partial(_compare, 4, 5001, dtype, device))
    rows, vocab = scenarios.production_requests(device), scenarios.VOCAB
    yield Case(f"{rows} rows of {vocab:,}", partial(_compare, rows, vocab, torch.float32, device))
    if device.type != "cpu":
        yield Case("65,536 rows", partial(_compare, 65_536, 100, torch.float32, device))


def _workload(device: torch.device) -> Workload:
    logits = torch.randn(scenarios.production_requests(device), scenarios.VOCAB, device=device)
    return Workload(f"{len(logits)} rows", partial(count, logits))


CHECKS = {"v2_libdevice": Check(_cases, _workload)}
