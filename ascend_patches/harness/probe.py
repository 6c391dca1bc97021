"""What a feature's `probe.py` gives the self-check, as `PROBES = {patch id: Probe}`."""

import importlib.util
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Patch
from ascend_patches.harness.checks import Workload

# Some faults of the chip show only after several launches.
REPEATS = 12
EVERYTHING = frozenset({"v1", "v2", "drafts", "mrope", "nans"})


@dataclass(frozen=True)
class Model:
    """What the engine will serve. A probe takes its shapes, so that it runs the same binaries."""

    device: torch.device
    vocab: int
    dtype: torch.dtype
    max_length: int
    uses: frozenset[str] = EVERYTHING
    # The head's size, its sections, whether they interleave, and the heads of q and of k.
    rotary: tuple[Any, ...] = (128, (24, 20, 20), True, 4, 1)


@dataclass(frozen=True)
class Probe:
    when: set[str]  # of `Model.uses`
    compare: Callable[[Model], None]  # with the reference; raises AssertionError on a mismatch
    workload: Callable[[Model], Workload] | None = None
    # The release's own code is only slow, or `compare` shows its fault. So it may serve.
    release_may_serve: bool = False
    # Measures fields of the profile's `Tiling` for the kernel.
    tune: Callable[[Model], dict[str, float]] | None = field(default=None, kw_only=True)


def probe_of(patch: Patch) -> Probe | None:
    module = f"{patch.feature}.probe"
    if patch.source != loader.BUILT_IN or importlib.util.find_spec(module) is None:
        return None
    probes: dict[str, Probe] = pkgutil.resolve_name(f"{module}:PROBES")
    return probes.get(patch.id)
