"""Our short way to a binary, held against triton-ascend's own launch. Only the chip is mocked."""

from types import SimpleNamespace
from unittest import mock

import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from ascend_patches.device.launch import Launcher
from tests.support.compiler.shapes import Shape


@pytest.fixture
def chip():
    """Give a fresh kernel, the binaries compiled for it, and the calls that reach the driver."""

    @triton.jit(do_not_specialize=["rows"])
    def kernel(logits, stride, rows, table, BLOCK: tl.constexpr):
        pass

    compiled, started = [], mock.Mock()

    def compile_for_chip(source, **_):
        binary = mock.Mock(src=source, run=started, **{"launch_metadata.return_value": None})
        compiled.append(binary)
        return binary

    driver = mock.Mock(
        **{
            "get_current_device.return_value": 0,
            "get_current_target.return_value": GPUTarget("npu", "Ascend910B3", 0),
            "get_current_stream.side_effect": lambda device: f"stream of {device}",
        }
    )
    with (
        mock.patch.object(triton.runtime.driver, "active", driver),
        mock.patch("triton.compiler.compile", compile_for_chip),
    ):
        yield SimpleNamespace(kernel=kernel, compiled=compiled, started=started)


def test_the_driver_gets_the_very_call_that_triton_ascend_makes(chip, capsys):
    launcher = Launcher(chip.kernel, Shape("int32", 4), 128)
    logits = Shape("float32", 4, 32)
    launcher(7, logits, 32, 4)
    with mock.patch.object(chip.kernel, "run") as slow_way:
        launcher(7, logits, 32, 4)
    slow_way.assert_not_called()
    by_triton, by_us = chip.started.call_args_list
    assert by_us == by_triton
    assert capsys.readouterr().out == ""  # it prints a warning at an option meant for a GPU


def test_each_form_gets_its_own_binary_and_a_batch_size_does_not(chip):
    launcher = Launcher(chip.kernel, Shape("int32", 4), 128)
    unaligned = Shape("float32", 4, 32)
    unaligned.data_ptr = lambda: 4
    forms = [
        (Shape("float32", 4), 32),
        (Shape("float16", 4), 32),
        (unaligned, 32),
        (unaligned, 33),
    ]
    for rows in (1, 16, 17):
        for index, form in enumerate(forms):
            launcher(1, *form, rows)
            assert chip.started.call_args.args[4] is chip.compiled[index].function
    assert len(chip.compiled) == len(forms)


def test_a_kernel_that_has_run_is_not_reported_as_failed_if_tritons_internals_differ(chip):
    launcher = Launcher(chip.kernel, Shape("int32", 4), 128)
    with mock.patch.object(chip.kernel, "run", return_value=object()) as through_triton:
        for launches in (1, 2):
            launcher(1, Shape("float32", 4, 32), 32, 4)
            assert through_triton.call_count == launches
