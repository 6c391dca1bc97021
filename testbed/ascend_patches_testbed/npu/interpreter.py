"""Spares Triton's interpreter the work that it repeats. No result changes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def speed_up() -> None:
    _rebind_once_a_launch()
    _remember_types()
    _remember_block_types()
    _skip_idle_promotions()
    # It works overflow checks out for each integer operation, and then ignores them.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _rebind_once_a_launch() -> None:
    """It rebinds all of `triton.language` at each call of a function such as `tl.sum`."""
    rebind, execute = interpreter._patch_lang, interpreter.GridExecutor.__call__
    rebound: dict[str, Any] = {}

    def rebind_once(function: Callable[..., Any]) -> Any:
        if function.__module__ not in rebound:
            rebound[function.__module__] = rebind(function)
        return rebound[function.__module__]

    def execute_afresh(*args: Any, **options: Any) -> None:
        rebound.clear()  # a launch undoes the rebinding as it ends
        execute(*args, **options)

    interpreter._patch_lang = rebind_once
    interpreter.GridExecutor.__call__ = execute_afresh


def _remember_types() -> None:
    """Each value works out its numpy type, its shape and its size from its Triton type."""
    numpy_type, describe = interpreter._get_np_dtype, tl.tensor.__init__
    numpy_types: dict[str, Any] = {}
    shapes: dict[str, dict[str, Any]] = {}

    def known_numpy_type(kind: Any) -> Any:
        if kind.name not in numpy_types:
            numpy_types[kind.name] = numpy_type(kind)
        return numpy_types[kind.name]

    def describe_once(self: Any, handle: Any, kind: Any) -> None:
        if kind.name not in shapes:
            describe(self, handle, kind)
            shapes[kind.name] = vars(self).copy()
        vars(self).update(shapes[kind.name], handle=handle, type=kind, dtype=kind.scalar)

    interpreter._get_np_dtype = known_numpy_type
    tl.tensor.__init__ = describe_once


def _remember_block_types() -> None:
    describe = tl.block_type.__init__
    known: dict[tuple[str, str], dict[str, Any]] = {}

    def describe_once(self: Any, element_ty: Any, shape: Any) -> None:
        key = element_ty.name, str([getattr(size, "value", size) for size in shape])
        if key not in known:
            describe(self, element_ty, shape)
            known[key] = vars(self).copy()
        vars(self).update(known[key])

    tl.block_type.__init__ = describe_once


def _skip_idle_promotions() -> None:
    """Two operands of one wide type and one shape need neither a cast nor a broadcast."""
    promote = TritonSemantic.binary_op_type_checking_impl
    wide = {kind.name for kind in (tl.int32, tl.int64, tl.float32)}

    @functools.wraps(promote)
    def promote_if_needed(self: Any, lhs: Any, rhs: Any, *args: Any, **options: Any) -> Any:
        both_tensors = type(lhs) is type(rhs) is tl.tensor
        if both_tensors and lhs.type.name == rhs.type.name and lhs.dtype.name in wide:
            return lhs, rhs
        return promote(self, lhs, rhs, *args, **options)

    TritonSemantic.binary_op_type_checking_impl = promote_if_needed
