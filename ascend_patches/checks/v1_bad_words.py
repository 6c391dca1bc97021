from collections.abc import Iterator
from functools import partial

import torch

from ascend_patches.checks import reference, scenarios
from ascend_patches.checks.base import Case, Check
from ascend_patches.checks.v1_driver import V1DraftDriver, V1Driver


def _cases(device: torch.device) -> Iterator[Case]:
    for label, driver in (("sampler", V1Driver), ("rejection", V1DraftDriver)):
        rest = (scenarios.censored, reference.bad_words, [torch.float32], device)
        for case in scenarios.cases(driver, *rest):
            yield Case(f"{label}: {case.name}", case.run)


CHECK = Check(_cases, partial(scenarios.workload, V1DraftDriver, scenarios.censored, 3))
