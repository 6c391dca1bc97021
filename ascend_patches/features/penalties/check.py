from collections.abc import Callable
from functools import partial

import torch

from ascend_patches.features.penalties.reference import penalties
from ascend_patches.harness import scenarios
from ascend_patches.harness.checks import Check, float_dtypes
from ascend_patches.harness.v1 import V1DraftDriver, V1Driver
from ascend_patches.harness.v2 import V2Driver


class V2PenaltiesDriver(V2Driver):
    state_class = "vllm.v1.worker.gpu.sample.penalties:PenaltiesState"


def _check(
    driver: scenarios.MakeDriver, drafts: int, dtypes: Callable[[], list[torch.dtype]]
) -> Check:
    return Check(
        lambda device: scenarios.cases(driver, scenarios.penalised, penalties, dtypes(), device),
        partial(scenarios.workload, driver, scenarios.penalised, drafts),
    )


CHECKS = {
    "v1_penalties": _check(V1Driver, 0, lambda: [torch.float32]),
    "v1_rejection_penalties": _check(V1DraftDriver, 3, lambda: [torch.float32]),
    "v2_penalties": _check(V2PenaltiesDriver, 3, float_dtypes),
}
