"""A launch that is too large for the chip does, in parts, exactly what it would have done."""

import itertools
import math

import pytest
import torch
import triton
import triton.language as tl

from ascend_patches.features.launch_grid import jit as launch_grid
from ascend_patches.features.launch_grid.ops import boxes, launch_in_boxes
from tests.support.ascend_rules import LaunchError, launch_rules, memory_rules


@triton.jit
def _count_visits(visits, STEP: tl.constexpr = 1):
    row = tl.program_id(0) * tl.num_programs(1) + tl.program_id(axis=1)
    tl.atomic_add(visits + row * tl.num_programs(2) + tl.program_id(2), STEP)


@triton.jit
def _place():
    return tl.program_id(0)


@triton.jit
def _asks_through_a_helper(visits):
    tl.store(visits + _place(), 1)


@triton.jit
def _asks_about_any_axis(visits, AXIS: tl.constexpr = 0):
    tl.store(visits + tl.program_id(AXIS), 1)


def triton_run(kernel, *args, **kwargs):
    return kernel.run(*args, **kwargs)


def patched_launch(kernel, grid, *args, **kwargs):
    return launch_grid.run(triton_run, kernel, *args, grid=grid, warmup=False, **kwargs)


@pytest.mark.parametrize("grid", [(8192, 149, 1), (65_536, 1, 1), (2, 70_000, 1), (3, 2, 70_000)])
def test_the_parts_fit_the_chip_and_cover_the_grid_once(grid):
    visits = torch.zeros(grid, dtype=torch.int8)
    for first, size in boxes(grid):
        assert 0 < math.prod(size) <= 65_535
        assert all(a + n <= whole for a, n, whole in zip(first, size, grid, strict=True))
        visits[tuple(slice(a, a + n) for a, n in zip(first, size, strict=True))] += 1
    assert (visits == 1).all()


@pytest.mark.parametrize(("grid", "limit"), list(itertools.product([(9,), (5, 3, 4)], [1, 3, 8])))
def test_each_program_sees_its_place_in_the_whole_grid(grid, limit):
    visits = torch.zeros(grid, dtype=torch.int32)
    with launch_rules() as launches, memory_rules():
        launch_in_boxes(triton_run, _count_visits, grid, (visits,), {"STEP": 7}, limit)
    assert (visits == 7).all()
    assert max(launch.programs for launch in launches) <= limit


@pytest.mark.parametrize(
    ("grid", "expected"),
    [
        ((0,), []),
        ((4, 0), []),
        ((65_535,), [(65_535,)]),
        ((440, 149), [(439, 149, 1), (1, 149, 1)]),
        (lambda named: (65_536 * named["STEP"],), [(65_535, 1, 1), (1, 1, 1)]),
    ],
)
def test_only_a_launch_that_the_chip_would_refuse_changes(grid, expected):
    with launch_rules(run=False) as launches:
        patched_launch(_count_visits, grid, torch.zeros(1), multibuffer=False)
    assert [launch.grid for launch in launches] == expected
    assert all(launch.options["multibuffer"] is False for launch in launches)


@pytest.mark.parametrize(
    ("kernel", "elements"),
    [(_asks_through_a_helper, 1), (_asks_about_any_axis, 1), (_count_visits, 2**31)],
    ids=["helper", "variable_axis", "offsets_would_wrap"],
)
def test_a_launch_that_is_not_safe_to_split_is_still_refused(kernel, elements):
    with launch_rules(run=False), pytest.raises(LaunchError):
        patched_launch(kernel, (65_536,), torch.zeros(1).expand(elements))
