"""Tells whether our step is the faster one for a batch.

On the device it always is. But it can take more launches than the release's, and a small batch
waits for those. The figures are host time in units of one launch, measured on an H200.
"""

from typing import NamedTuple

from ascend_patches.core import runtime
from ascend_patches.features.step.columns import OPERATION


class Parts(NamedTuple):
    """What a batch needs, or what each need costs."""

    narrow: int
    too_wide_for_kernels: int
    wide: int
    wide_top_p: int
    several_kinds: int
    logprobs: int
    processed_logprobs: int  # on top of those; a count of torch calls, not a measurement


_KERNELS = Parts(
    10,
    too_wide_for_kernels=46,
    wide=18,
    wide_top_p=0,
    several_kinds=12,
    logprobs=6,
    processed_logprobs=25,
)
_TORCH = Parts(
    56,
    too_wide_for_kernels=0,
    wide=40,
    wide_top_p=89,
    several_kinds=12,
    logprobs=55,
    processed_logprobs=25,
)
_RELEASE_LOGPROBS, _LEAVING_ROWS = 35, 25
# By whether the release sorts: its launches, and the logits that it gets through during one.
_RELEASE = {True: (45, 180_000), False: (12, 1_400_000)}
# An estimate: a 910B has about a quarter of an H200's memory bandwidth.
_ASCEND_IS_SLOWER = 4
# A shorter row has nothing to gain. So other patches' small checks still reach the release's code.
_SHORTEST_ROW = 512


def is_worth_it(parts: Parts, rows: int, vocab: int, sorts: bool, leaves_rows: bool) -> bool:
    """`rows` counts those that we would serve. Every rank must get the same answer."""
    if vocab < _SHORTEST_ROW:
        return False
    # A CPU has no launches. The 310P's release draws noise on the host, or sums whole rows.
    if runtime.profile.name in ("cpu", "310p"):
        return True
    # Ranks agree on the self-check's verdict. They need not agree on a later move to torch.
    is_torch = OPERATION in runtime.passed_over
    ours = sum(
        need * cost for need, cost in zip(parts, _TORCH if is_torch else _KERNELS, strict=True)
    )
    launches, pace = _RELEASE[sorts]
    if "ascend" in runtime.profile.capabilities:
        pace //= _ASCEND_IS_SLOWER
    ours += leaves_rows * (launches + _LEAVING_ROWS)
    return ours <= max(launches + parts.logprobs * _RELEASE_LOGPROBS, rows * vocab // pace)
