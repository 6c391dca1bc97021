from collections.abc import Iterator
from functools import partial

import torch

from ascend_patches.checks import reference, scenarios
from ascend_patches.checks.base import Case, Check, float_dtypes
from ascend_patches.checks.v2_driver import V2Driver


def driver(requests: list[reference.Request], vocab: int, device: torch.device) -> V2Driver:
    from vllm.v1.worker.gpu.sample.bad_words import BadWordsState

    return V2Driver(BadWordsState, requests, vocab, device)


def _cases(device: torch.device) -> Iterator[Case]:
    return scenarios.cases(driver, scenarios.censored, reference.bad_words, float_dtypes(), device)


CHECK = Check(_cases, partial(scenarios.workload, driver, scenarios.censored, 3))
