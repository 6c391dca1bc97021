"""Runs a Triton launch that Ascend would refuse as several launches that it takes."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ascend_patches.core.profiles import ASCEND_GRID_LIMIT

Triple = tuple[int, ...]


def boxes(grid: Triple, limit: int = ASCEND_GRID_LIMIT) -> Iterator[tuple[Triple, Triple]]:
    """Cover a grid of three axes with (first program, size) boxes of at most `limit` programs."""
    steps: list[int] = []
    for size in reversed(grid):
        steps.insert(0, min(size, limit))
        limit //= steps[0]
    axes = [
        [(first, min(step, size - first)) for first in range(0, size, step)]
        for size, step in zip(grid, steps, strict=True)
    ]
    for box in itertools.product(*axes):
        yield tuple(first for first, _ in box), tuple(size for _, size in box)


def launch_in_boxes(
    run: Callable[..., Any],
    kernel: Any,
    grid: Triple,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    limit: int = ASCEND_GRID_LIMIT,
) -> None:
    """`run` is Triton's launcher. A launch that is not safe to split goes to it as it is."""
    from ascend_patches.features.launch_grid.shifted import FIRST, SIZE, shifted

    copy = None if any(map(_outgrows_int32, (*args, *kwargs.values()))) else shifted(kernel)
    if copy is None:
        run(kernel, *args, grid=grid, warmup=False, **kwargs)
        return
    grid = (*grid, 1, 1)[:3]
    for first, size in boxes(grid, limit):
        place = dict(zip((*FIRST, *SIZE), (*first, *grid), strict=True))
        run(copy, *args, grid=size, warmup=False, **kwargs, **place)


def _outgrows_int32(argument: Any) -> bool:
    """Most kernels compute offsets in 32 bits. The chip's refusal is better than a wrapped one."""
    return hasattr(argument, "numel") and argument.numel() >= 2**31
