"""The arithmetic that every penalties kernel shares."""

import triton
import triton.language as tl


@triton.jit
def penalise(logits, counts, seen, repetition, frequency, presence):
    """`counts` and `seen` are fp32, because Ascend orders integers one lane at a time."""
    wide = logits.to(tl.float32)
    wide *= tl.where(wide > 0, 1.0 / repetition, repetition)
    wide -= frequency * counts
    wide -= presence * tl.minimum(counts, 1.0)
    return tl.where(seen > 0, wide.to(logits.dtype), logits)


@triton.jit
def is_neutral(repetition, frequency, presence):
    return (repetition == 1.0) & (frequency == 0.0) & (presence == 0.0)
