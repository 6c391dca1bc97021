"""A slot's row in the table of distinct tokens: a header, then the list."""

from collections.abc import Callable
from functools import partial
from typing import Any

import triton.language as tl

# How many tokens are listed, and how much of the history they cover.
LENGTH = tl.constexpr(0)
CURSOR = tl.constexpr(1)
# A recent copy of both. Only the host changes it, so all programs of a launch agree on it.
SETTLED_LENGTH = tl.constexpr(2)
SETTLED_CURSOR = tl.constexpr(3)
# Where idle lanes of a scatter write.
SPARE = tl.constexpr(4)
LIST = tl.constexpr(16)


def settler(lists: Any) -> Callable[[], object]:
    """Return the copy that brings every slot's settled figures up to date."""
    current, settled = (lists.narrow(1, start.value, 2) for start in (LENGTH, SETTLED_LENGTH))
    return partial(settled.copy_, current)
