"""Spares Triton's interpreter work that it repeats, and that is most of an engine's step."""

import functools
from collections.abc import Callable
from typing import Any

from triton.runtime import interpreter


@functools.cache
def set_up_once_a_launch() -> None:
    """It rebinds all of `triton.language` whenever a kernel calls a function such as `tl.sum`."""
    rebind, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    rebound: dict[str, Any] = {}

    # What is rebound depends on the names that the function's module imports.
    def rebind_once(function: Callable[..., Any]) -> Any:
        if function.__module__ not in rebound:
            rebound[function.__module__] = rebind(function)
        return rebound[function.__module__]

    # A launch undoes the rebinding as it ends.
    def launch_afresh(self: Any, *args: Any, **kwargs: Any) -> Any:
        rebound.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang = rebind_once
    interpreter.GridExecutor.__call__ = launch_afresh
