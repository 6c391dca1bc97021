"""Make Triton's interpreter refuse what an Ascend chip refuses.

Set ``TRITON_INTERPRET=1`` before Triton is imported. Then::

    with launch_rules() as launches, memory_rules():
        my_op(logits)
    assert [launch.kernel for launch in launches] == ["_my_kernel"]

    with launch_rules("310p"):               # any launch raises
        my_op(logits)

    with launch_rules(run=False, enforce=False) as launches:   # only take notes
        my_op(huge_logits)
    assert not [launch for launch in launches if launch.refusal]

The rules sit in the interpreter's executor, below ``kernel.run``, so whatever wraps a launch is
held to them too. Ascend's own launch options (``multibuffer`` and the like) are accepted.
"""

import inspect
import math
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest import mock

from triton.runtime import interpreter

from tests.support.memory_rules import MemoryRuleError, memory_rules

__all__ = ["Launch", "LaunchError", "MemoryRuleError", "launch_rules", "memory_rules"]

MAX_PROGRAMS = 65_535

# What users see: from triton-ascend's launcher, from CANN's runtime, and from the compiler.
GRID_TOO_LARGE = "grid should be less than 65536!"
GRID_EMPTY = "KernelLaunch failed because value 0 for parameter coreDim is invalid."
NO_TRITON = "bishengir-compile: for the --target option: Cannot find option named 'Ascend310P3'!"


class LaunchError(RuntimeError):
    """The chip would not have started this kernel."""


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: tuple
    options: dict
    refusal: str | None

    @property
    def programs(self):
        return math.prod(self.grid)


@contextmanager
def launch_rules(profile="910b", *, run=True, enforce=True):
    """Yield the list of launches, and raise `LaunchError` at one that the chip would refuse.

    `run` is a flag, or a function of the `Launch`, that says whether the kernel is executed.
    With `enforce=False` a refusal is only noted in its `Launch`.
    """
    launches = []
    execute = interpreter.GridExecutor.__call__

    def checked(executor, *args, **kwargs):
        launch = _describe(executor, args, kwargs, profile)
        launches.append(launch)
        if enforce and launch.refusal:
            raise LaunchError(f"{launch.refusal} [{launch.kernel}, grid {launch.grid}]")
        if run(launch) if callable(run) else run:
            with _language_patched_once(), _no_overflow_checks():
                execute(executor, *args, **kwargs)

    with mock.patch.object(interpreter.GridExecutor, "__call__", checked):
        yield launches


def _describe(executor, args, kwargs, profile):
    named = {name: value for name, value in kwargs.items() if name in executor.arg_names}
    options = {name: value for name, value in kwargs.items() if name not in named}
    # Binding here also catches a wrong call to a kernel that is only recorded.
    arguments = inspect.getcallargs(executor.fn, *args, **named)
    grid = executor.grid(arguments) if callable(executor.grid) else executor.grid
    grid = tuple(int(size) for size in grid)
    return Launch(executor.fn.__name__, grid, options, _refusal(math.prod(grid), profile))


def _refusal(programs, profile):
    if profile == "310p":
        return NO_TRITON
    if programs == 0:
        return GRID_EMPTY
    return GRID_TOO_LARGE if programs > MAX_PROGRAMS else None


@contextmanager
def _language_patched_once():
    """The interpreter redoes its set-up at every call of a device function, for milliseconds."""
    patch_language = interpreter._patch_lang
    done = {}

    def once(fn):
        if fn.__module__ not in done:
            done[fn.__module__] = patch_language(fn)
        return done[fn.__module__]

    with mock.patch.object(interpreter, "_patch_lang", once):
        yield


def _no_overflow_checks():
    """The interpreter works them out for each integer operation, and then ignores them."""
    builder = interpreter.interpreter_builder
    return mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=False))
