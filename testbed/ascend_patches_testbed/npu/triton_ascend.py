"""What triton-ascend adds to Triton, for the interpreter: its driver and its language."""

import importlib
import math
from types import SimpleNamespace

import numpy as np
import triton
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import (
    GridExecutor,
    InterpretedFunction,
    InterpreterBuilder,
    TensorHandle,
)
from triton.runtime.jit import JITFunction, KernelInterface

from ascend_patches_testbed.npu.modules import provide, provide_version
from ascend_patches_testbed.npu.philox import philox_32


def install(chip):
    provide_version("triton-ascend", "3.2.1")
    _install_driver(chip)
    _launch_as_on_the_chip()
    _allow_any_block_size()
    _type_comparisons()
    tl.random.philox_impl = philox_32
    slices = {fn.__name__: fn for fn in (get_element, extract_slice, insert_slice)}
    vars(tl).update(slices)  # where the early builds keep them
    provide("triton.language.extra.cann")
    provide("triton.language.extra.cann.extension", **slices)
    provide(
        "triton.language.extra.cann.libdevice",
        isnan=_elementwise(np.isnan, tl.int1),
        isinf=_elementwise(np.isinf, tl.int1),
        log1p=_elementwise(np.log1p),
        nearbyint=_elementwise(np.rint),
    )
    for name in ("extension", "libdevice"):
        importlib.import_module(f"triton.language.extra.cann.{name}")


def _install_driver(chip):
    properties = {
        "max_shared_mem": 1,
        "num_aicore": chip.cube_cores,
        "num_vectorcore": chip.vector_cores,
    }
    driver = SimpleNamespace(
        utils=SimpleNamespace(get_device_properties=lambda device: dict(properties)),
        get_current_device=lambda: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("npu", chip.name, 0),
        get_benchmarker=lambda: triton.testing.do_bench,
    )
    triton.runtime.driver.set_active(driver)


def _launch_as_on_the_chip():
    """There every launch passes through `JITFunction.run`, which the interpreter bypasses."""

    def run(self, *args, grid, warmup, **kwargs):
        if not warmup:
            GridExecutor(self.rewrite(), self.arg_names, grid)(*args, **kwargs)

    JITFunction.run = run
    InterpretedFunction.__getitem__ = KernelInterface.__getitem__
    # The setter ignores Triton 3.5, which gives each kernel a `run` of its own.
    InterpretedFunction.run = property(lambda self: JITFunction.run.__get__(self), lambda *_: None)


def _allow_any_block_size():
    """Ascend's blocks need not be powers of two, and vllm-ascend's kernels use that."""

    def arange(semantic, start, end, *, ret_ty=None):
        block = tl.block_type(tl.int32, [end - start])
        return tl.tensor(semantic.builder.create_make_range(block, start, end), block)

    TritonSemantic.arange = arange
    tl.core.validate_block_shape = math.prod


def _type_comparisons():
    """The interpreter types a comparison as its operands, so `(x < 0.5) & mask` fails there."""
    binary_op = InterpreterBuilder.binary_op

    def typed(builder, lhs, rhs, op):
        result = binary_op(builder, lhs, rhs, op)
        if result.data.dtype == np.bool_:
            result.dtype = tl.int1
        return result

    InterpreterBuilder.binary_op = typed


def _tensor(data, dtype):
    kind = tl.block_type(dtype, list(data.shape)) if data.ndim else dtype
    return tl.tensor(TensorHandle(np.atleast_1d(data), dtype), kind)


def _int(value):
    return int(value.handle.data.item() if isinstance(value, tl.tensor) else value)


def _window(offsets, sizes, strides):
    spans = zip(map(_int, offsets), map(_int, sizes), map(_int, strides), strict=True)
    return tuple(slice(start, start + size * step, step) for start, size, step in spans)


def _elementwise(function, dtype=None):
    def apply(x):
        values = x.to(tl.float32) if dtype else x  # numpy has no bfloat16
        return _tensor(function(values.handle.data).reshape(x.shape), dtype or x.dtype)

    return apply


def get_element(src, indice):
    return _tensor(np.asarray(src.handle.data[tuple(map(_int, indice))]), src.dtype)


def extract_slice(ful, offsets, sizes, strides):
    return _tensor(ful.handle.data[_window(offsets, sizes, strides)], ful.dtype)


def insert_slice(ful, sub, offsets, sizes, strides):
    data = ful.handle.data.copy()
    data[_window(offsets, sizes, strides)] = sub.handle.data
    return _tensor(data, ful.dtype)
