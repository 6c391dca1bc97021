"""Fixes vLLM's sampling on Ascend NPUs: import this before vLLM starts.

The names in `__all__` are the whole Python interface. Every submodule is private.
"""

from ascend_patches.errors import PatchError
from ascend_patches.patching import process as _process
from ascend_patches.patching.notices import PatchStatus

__all__ = ["PatchError", "PatchStatus", "revert", "status"]
__version__ = "0.3.0"


def status() -> list[PatchStatus]:
    """Return one record a patch, for this process."""
    return _process.manager().status()


def revert() -> None:
    """Put every original back, and apply nothing more in this process."""
    _process.manager().revert()


_process.manager()
