"""A caller may keep what a launch returns. Triton is triton-ascend's; only the chip is mocked."""

from unittest import mock

import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from ascend_patches.features.launch_grid import jit
from tests.support.compiler.shapes import Shape


@pytest.fixture
def started():
    """The grid and the value of each launch that reaches the driver."""
    launches = []

    def compile_for_chip(source, **_):
        def run(x, y, z, *rest):
            arguments = rest[6:]  # after the stream, the binary's handles and the hooks
            assert len(arguments) == len(source.signature)
            launches.append(((x, y, z), arguments[1]))

        binary = mock.MagicMock(src=source, run=run)
        binary.__getitem__.side_effect = lambda grid: lambda *args: run(*grid, *[None] * 6, *args)
        return binary

    target = GPUTarget("npu", "Ascend910B3", 0)
    driver = mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: target)
    with (
        mock.patch.object(triton.runtime.driver, "active", driver),
        mock.patch("triton.compiler.compile", compile_for_chip),
    ):
        yield launches


@pytest.mark.parametrize("first", [0, 70_000])
def test_what_an_empty_or_split_launch_returns_can_be_launched_again(started, first):
    @triton.jit(do_not_specialize=["value"])
    def kernel(cells, value, STEP: tl.constexpr):
        tl.store(cells + tl.program_id(0) * STEP, value)

    cells = Shape("int32", 4)
    kept = jit.run(type(kernel).run, kernel, cells, 5, grid=(first,), warmup=False, STEP=2)
    assert len(started) == (2 if first else 0)
    assert kept.src.fn is kernel
    started.clear()
    for programs, value in ((3, 6), (0, 7), (65_536, 8)):
        kept[programs, 1, 1](cells, value)
    assert started == [((3, 1, 1), 6), ((65_535, 1, 1), 8), ((1, 1, 1), 8)]
