"""Counts the NaNs in each row of logits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import triton
import triton.language as tl

from ascend_patches.core import runtime
from ascend_patches.core.libdevice import cann_libdevice
from ascend_patches.device.launch import launch, programs_for

if TYPE_CHECKING:
    from torch import Tensor

libdevice: Any = cann_libdevice()


@triton.jit(do_not_specialize=["rows"])
def count_nans(logits, stride, out, rows, vocab, BLOCK: tl.constexpr, CANN: tl.constexpr):
    """`logits [rows, vocab]` to `out [rows]`. fp32 adds exactly up to 16 million."""
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        found = tl.zeros([BLOCK], tl.float32)
        for start in range(0, vocab, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            cells = logits + tl.cast(row, tl.int64) * stride + columns
            values = tl.load(cells, mask=columns < vocab, other=0).to(tl.float32)
            if CANN:  # noqa: SIM108 - Triton must not compile the other branch
                is_nan = libdevice.isnan(values).to(tl.int1)
            else:
                is_nan = values != values
            found += tl.where(is_nan, 1.0, 0.0)
        tl.store(out + row, tl.sum(found).to(tl.int32))


def apply(logits: Tensor, out: Tensor) -> None:
    rows, vocab = logits.shape
    # The interpreter cannot call into a device library.
    use_cann = libdevice is not None and logits.device.type == "npu"
    launch(
        count_nans, min(rows, programs_for(logits.device)),
        logits, logits.stride(0), out, rows, vocab, runtime.profile.tiling.dense * 2, use_cann,
    )  # fmt: skip
