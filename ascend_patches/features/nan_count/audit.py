from collections.abc import Callable

import torch

from ascend_patches.harness import audits
from ascend_patches.patching.audit import Comparison


def _count(call: Callable[[], torch.Tensor], number: int, logits: torch.Tensor) -> Comparison:
    start = number % max(len(logits), 1)
    copies = (
        audits.download(x[start : start + audits.ROWS], logits.device) for x in (logits, call())
    )
    return audits.later(
        lambda rows, counts: int((rows.isnan().sum(1) != counts).sum()), logits.device, *copies
    )


AUDITORS = {"v2:get_num_nans": _count}
