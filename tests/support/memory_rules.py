"""Fail an interpreted kernel whose memory accesses are safe on a GPU and not on Ascend.

    with memory_rules():
        kernel[grid](...)

1. An active lane of any access stays inside the tensor argument that its pointer came from.
2. So does every lane of a gather: Ascend loads them all, and applies the mask afterwards.
3. A contiguous store has no mask that depends on a loaded vector: Ascend would rewrite the
   whole block, past the bound too. A bound that was loaded as a scalar is a bound.

Each value of the interpreter is tagged with where it came from. An address counts as computed
(a gather or a scatter) once a vector in it was loaded, or went through anything but sums,
products and changes of shape, since that is when the compiler stops seeing strides.
"""

from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
from triton.runtime import interpreter

_KEEP_STRIDES = {
    f"create_{name}"
    for name in (
        *("add", "sub", "mul", "addptr", "int_cast", "bitcast"),
        *("splat", "broadcast", "expand_dims", "reshape", "trans"),
    )
}


class MemoryRuleError(AssertionError):
    """On Ascend this access would touch memory that is not its own."""


class _Origin(NamedTuple):
    tensors: frozenset = frozenset()  # (first byte, end byte, shape) that a pointer may address
    loaded: bool = False
    computed: bool = False


_PLAIN = _Origin()


@contextmanager
def memory_rules():
    """Raise `MemoryRuleError` from a launch that breaks one of the module's three rules."""
    builder = interpreter.interpreter_builder
    reductions = interpreter.ReduceScanOpInterface
    replacements = [
        (interpreter, "_implicit_cvt", _tag_arguments(interpreter._implicit_cvt)),
        (reductions, "apply", _tag_reductions(reductions.apply)),
        (interpreter.GridExecutor, "__call__", _name_kernel(interpreter.GridExecutor.__call__)),
        *(
            (builder, name, _follow(name, getattr(builder, name)))
            for name in dir(builder)
            if name.startswith("create_")
        ),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


def _origin(handle):
    return getattr(handle, "origin", _PLAIN)


def _tag_arguments(convert):
    def tagged(argument):
        value = convert(argument)
        if hasattr(argument, "data_ptr"):
            tensor = interpreter._unwrap_tensor(argument)
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            span = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
            start = tensor.data_ptr()
            extent = (start, start + span * tensor.element_size(), tuple(tensor.shape))
            value.handle.origin = _Origin(frozenset([extent]))
        return value

    return tagged


def _tag_reductions(apply):
    def tagged(operation, inputs):
        outputs = apply(operation, inputs)
        loaded = any(_origin(value.handle).loaded for value in _each(inputs))
        for value in _each(outputs):
            if value.handle.data.size > 1:
                value.handle.origin = _Origin(loaded=loaded, computed=True)
        return outputs

    return tagged


def _each(values):
    return values if isinstance(values, tuple | list) else (values,)


def _follow(name, create):
    check = _CHECKS.get(name)
    scrambles = name not in _KEEP_STRIDES

    def followed(*args, **kwargs):
        if check:
            check(*args)
        results = create(*args, **kwargs)
        inputs = [_origin(arg) for arg in args if isinstance(arg, interpreter.TensorHandle)]
        for result in _each(results):
            if isinstance(result, interpreter.TensorHandle) and not hasattr(result, "origin"):
                vector = result.data.size > 1
                points = result.dtype.scalar.is_ptr() and not check
                result.origin = _Origin(
                    frozenset().union(*(i.tensors for i in inputs)) if points else frozenset(),
                    vector and (bool(check) or any(i.loaded for i in inputs)),
                    vector and bool(inputs) and (scrambles or any(i.computed for i in inputs)),
                )
        return results

    return followed


def _check_inside(pointers, lanes, what):
    tensors = _origin(pointers).tensors
    if not tensors:  # an address that was read from memory names no argument
        return
    stray = np.broadcast_to(lanes, pointers.data.shape).astype(bool)
    for start, end, _ in tensors:
        stray = stray & ((pointers.data < start) | (pointers.data >= end))
    if stray.any():
        start, _, shape = min(tensors)
        offset = int(pointers.data[stray][0]) - start
        raise MemoryRuleError(f"{what} points outside its tensor of shape {shape}: byte {offset}")


def _check_load(pointers, mask, *_):
    _check_inside(pointers, mask.data, "an active lane of a load")
    if _origin(pointers).computed:
        _check_inside(pointers, True, "a masked-off lane of a gather")


def _check_store(pointers, _value, mask, *_):
    _check_inside(pointers, mask.data, "an active lane of a store")
    if _origin(mask).loaded and not _origin(pointers).computed:
        raise MemoryRuleError("a contiguous store has a mask that depends on loaded data")


def _check_atomic(_operation, pointers, _value, mask, *_):
    _check_inside(pointers, mask.data, "an active lane of an atomic")


def _check_compare_and_swap(pointers, *_):
    _check_inside(pointers, True, "an active lane of an atomic")


_CHECKS = {
    "create_masked_load": _check_load,
    "create_masked_store": _check_store,
    "create_atomic_rmw": _check_atomic,
    "create_atomic_cas": _check_compare_and_swap,
}


def _name_kernel(execute):
    """The interpreter buries whatever a kernel raises in errors of its own."""

    def unburied(executor, *args, **kwargs):
        try:
            return execute(executor, *args, **kwargs)
        except interpreter.InterpreterError as error:
            cause = error
            while cause.__cause__:
                cause = cause.__cause__
            if isinstance(cause, MemoryRuleError):
                raise MemoryRuleError(f"{executor.fn.__name__}: {cause}") from error
            raise

    return unburied
