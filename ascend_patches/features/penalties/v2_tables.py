"""Lends vLLM's tables of penalties to the step's kernels, which apply them as they read."""

from typing import Any

from torch import Tensor

from ascend_patches.core import runtime
from ascend_patches.patching import kept, process

_PATCH = "v2_penalties"


class Lent:
    """Steps have gone by that did not catch the lists of distinct tokens up."""

    is_behind = False
    # Only while the step edits in torch: its longest sequence, and its most draft tokens.
    bounds: tuple[int, int] | None = None


def may_lend() -> bool:
    """With the patch off, the release's own penalties must run."""
    return process.manager().is_serving(_PATCH)


def lend(state: Any) -> tuple[Tensor, Tensor] | None:
    """The counts and the prompts' bits of a PenaltiesState."""
    if not may_lend():
        return None
    runtime.count_call(_PATCH)
    kept.of(state, Lent).is_behind = True
    return state.output_bin_counts, state.prompt_bin_mask
