"""Finds CANN's device library."""

import importlib
from contextlib import suppress
from types import ModuleType


def cann_libdevice() -> ModuleType | None:
    # triton-ascend 3.2.0 calls its extras `ascend`; later builds call them `cann`.
    for extras in ("cann", "ascend"):
        with suppress(ImportError):
            return importlib.import_module(f"triton.language.extra.{extras}.libdevice")
    return None
