"""A slot's row in the table of distinct tokens: a header, then the list."""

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
