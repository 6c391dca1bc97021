"""A slot's row in the table of distinct tokens: a header, then the list."""

from collections.abc import Callable
from functools import partial
from typing import Any

import triton
import triton.language as tl

# How many tokens are listed, and how much of the history they cover.
LENGTH = tl.constexpr(0)
CURSOR = tl.constexpr(1)
# A recent copy of both. Only the host changes it, so all programs of a launch agree on it.
SETTLED_LENGTH = tl.constexpr(2)
SETTLED_CURSOR = tl.constexpr(3)
LIST = tl.constexpr(16)


@triton.jit
def append(listed, length, ids, count, CAPACITY: tl.constexpr):
    """List the `count` distinct fp32 `ids` that are not -1, from the smallest, while they fit.

    They go one at a time, because `tl.cumsum` cannot be trusted with their places on Ascend.
    """
    last = -1.0
    for place in range(tl.maximum(length, 0), tl.minimum(length + count, CAPACITY)):
        last = tl.min(tl.where(ids > last, ids, 16777216.0))
        tl.store(listed + LIST + place, last.to(tl.int32))


def settler(lists: Any) -> Callable[[], object]:
    """Return the copy that brings every slot's settled figures up to date."""
    current, settled = (lists.narrow(1, start.value, 2) for start in (LENGTH, SETTLED_LENGTH))
    return partial(settled.copy_, current)
