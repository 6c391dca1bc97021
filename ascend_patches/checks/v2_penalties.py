from collections.abc import Iterator
from functools import partial

import torch

from ascend_patches.checks import reference, scenarios
from ascend_patches.checks.base import Case, Check, float_dtypes
from ascend_patches.checks.v2_driver import V2Driver


def driver(requests: list[reference.Request], vocab: int, device: torch.device) -> V2Driver:
    from vllm.v1.worker.gpu.sample.penalties import PenaltiesState

    return V2Driver(PenaltiesState, requests, vocab, device)


def _cases(device: torch.device) -> Iterator[Case]:
    return scenarios.cases(driver, scenarios.penalised, reference.penalties, float_dtypes(), device)


CHECK = Check(_cases, partial(scenarios.workload, driver, scenarios.penalised, 3))
