from functools import partial

import torch

from ascend_patches.checks import reference, scenarios
from ascend_patches.checks.base import Check
from ascend_patches.checks.v1_driver import V1DraftDriver, V1Driver


def _check(driver: scenarios.MakeDriver, drafts: int) -> Check:
    return Check(
        partial(scenarios.cases, driver, scenarios.penalised, reference.penalties, [torch.float32]),
        partial(scenarios.workload, driver, scenarios.penalised, drafts),
    )


CHECK = _check(V1Driver, 0)
REJECTION_CHECK = _check(V1DraftDriver, 3)
