"""Checks, before anything is rebound, that a target and a patch's function fit each other."""

import dis
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from inspect import Parameter, Signature
from typing import Any

from ascend_patches.core.registry.records import Target
from ascend_patches.errors import PatchError

SEE_DRIFT = "Run `ascend-patches drift` on this build's folder to see what changed"
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parameters_match(expected: tuple[str, ...], found: tuple[str, ...]) -> bool:
    """A last entry of `...` admits any further parameters."""
    expected = tuple(name.lstrip("*") for name in expected)
    if expected[-1:] == ("...",):
        return found[: len(expected) - 1] == expected[:-1]
    return found == expected


def check_target(target: Target, function: Any) -> Signature:
    assert target.params is not None
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        raise PatchError(f"{target.symbol} is no longer a function. {SEE_DRIFT}") from None
    if not parameters_match(target.params, tuple(signature.parameters)):
        raise PatchError(
            f"{target.symbol} takes ({', '.join(signature.parameters)}), but the patch was "
            f"written for ({', '.join(target.params)}). {SEE_DRIFT}"
        )
    return signature


def check_code(target: Target, code: Callable[..., Any], theirs: Signature) -> None:
    """Refuse a function that no call of the target could reach."""
    try:
        ours = inspect.signature(code)
    except ValueError:
        return  # a built-in function does not say
    named = [p for p in theirs.parameters.values() if p.kind not in _VARIADIC]
    required = [p for p in named if p.default is p.empty]
    starts_too_soon = named and list(ours.parameters)[:1] == [named[0].name]
    is_open = len(named) < len(theirs.parameters)
    calls = (
        named[:count] + [p for p in named[count:] if p in required]
        for count in range(len(named) + 1)
    )
    if starts_too_soon or not any(_takes(ours, call, is_open) for call in calls):
        raise PatchError(
            f"{target.code} takes ({', '.join(ours.parameters)}), but it is called with "
            f"({', '.join(['original', *theirs.parameters])}). Give it those parameters"
        )


def _takes(ours: Signature, passed: Sequence[Parameter], is_open: bool) -> bool:
    """Callers may pass any number of the last arguments by name."""
    for split in range(len(passed) + 1):
        with suppress(TypeError):
            by_name = dict.fromkeys(p.name for p in passed[split:])
            (ours.bind_partial if is_open else ours.bind)(None, *passed[:split], **by_name)
            return True
    return False


def ignores_original(code: Callable[..., Any]) -> bool:
    """Tell whether a function never reads its first parameter."""
    if not (inspect.isfunction(code) and code.__code__.co_argcount):
        return False
    first = code.__code__.co_varnames[0]
    operands = (instruction.argval for instruction in dis.get_instructions(code))
    return not any(first in (x if isinstance(x, tuple) else (x,)) for x in operands)
