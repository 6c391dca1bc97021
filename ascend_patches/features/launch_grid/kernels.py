"""A kernel with one program a cell, unlike our others: `verify` tries the grid limit with it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    from torch import Tensor


@triton.jit
def number_programs(cells):
    """Writes each cell of `cells [grid rows, grid columns]` its own flat index."""
    index = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(cells + index, index)


def apply(cells: Tensor) -> None:
    number_programs[tuple(cells.shape)](cells)
