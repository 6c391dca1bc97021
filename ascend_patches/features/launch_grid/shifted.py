"""Derives from anyone's Triton kernel a copy that runs one box of a larger grid.

The copy takes six more integers, and answers `program_id` and `num_programs` as if it were part
of the whole grid. Nothing else changes, so it asks nothing new of Ascend's compiler.
"""

import ast
import functools
import inspect
import linecache
import textwrap
from collections.abc import Iterator
from typing import Any

import triton

FIRST = ("grid_first_0", "grid_first_1", "grid_first_2")
SIZE = ("grid_size_0", "grid_size_1", "grid_size_2")
_QUERIES = ("program_id", "num_programs")


class _CannotShiftError(Exception):
    pass


@functools.cache
def _shifted(function: Any, unspecialised: tuple[Any, ...]) -> Any:
    try:
        source = _shifted_source(function)
    except (_CannotShiftError, OSError):
        return None
    # Triton reads a kernel's source back through `inspect`, which looks here.
    filename = f"<{function.__module__}.{function.__name__}, shifted>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    defined: dict[str, Any] = {}
    exec(compile(source, filename, "exec"), function.__globals__, defined)
    (copy,) = defined.values()
    return triton.jit(copy, do_not_specialize=[*unspecialised, *FIRST, *SIZE])


def shifted(kernel: Any) -> Any:
    """Return the copy, or None if the kernel asks for its place in a way that we cannot see."""
    return _shifted(kernel.fn, tuple(getattr(kernel, "do_not_specialize", None) or ()))


def _shifted_source(function: Any) -> str:
    if function.__closure__ or any(map(_asks_for_its_place, _helpers(function, set()))):
        raise _CannotShiftError
    definition = _definition(function)
    queries = sum(_name(node) in _QUERIES for node in ast.walk(definition))
    shift = _Shift()
    shift.visit(definition)
    if shift.rewritten != queries:
        raise _CannotShiftError
    definition.decorator_list = []
    definition.args.args += [ast.arg(name) for name in (*FIRST, *SIZE)]
    definition.args.defaults += [ast.Constant(0) for _ in (*FIRST, *SIZE)]
    return ast.unparse(definition) + "\n"


class _Shift(ast.NodeTransformer):
    rewritten = 0

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if _name(node.func) not in _QUERIES:
            return node
        axis = [*node.args, *(keyword.value for keyword in node.keywords)][0]
        if not isinstance(axis, ast.Constant) or not isinstance(axis.value, int):
            raise _CannotShiftError
        self.rewritten += 1
        if _name(node.func) == "num_programs":
            return ast.Name(SIZE[axis.value], ast.Load())
        return ast.BinOp(node, ast.Add(), ast.Name(FIRST[axis.value], ast.Load()))


def _definition(function: Any) -> ast.FunctionDef:
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    return definition


def _name(node: ast.AST) -> str | None:
    return getattr(node, "attr", None) or getattr(node, "id", None)


def _asks_for_its_place(function: Any) -> bool:
    return any(name in _QUERIES for name in function.__code__.co_names)


def _helpers(function: Any, seen: set[Any]) -> Iterator[Any]:
    """The device functions that it may call, directly or not, by name or through a module."""
    names = function.__code__.co_names
    values = [function.__globals__.get(name) for name in names]
    values += [vars(v).get(name) for v in values if inspect.ismodule(v) for name in names]
    for value in values:
        helper = getattr(value, "fn", None)
        if inspect.isfunction(helper) and helper not in seen:
            seen.add(helper)
            yield helper
            yield from _helpers(helper, seen)
