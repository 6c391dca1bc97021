"""What the self-check takes from a patch's `Check`."""

from collections.abc import Callable, Set
from dataclasses import dataclass

from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Patch
from ascend_patches.harness.checks import Model, Workload, check_of

__all__ = ["Model", "Probe", "probe_of"]


@dataclass(frozen=True)
class Probe:
    when: Set[str]
    compare: Callable[[Model], None]
    workload: Callable[[Model], Workload] | None
    release_may_serve: bool
    tune: Callable[[Model], dict[str, float]] | None


def probe_of(patch: Patch) -> Probe | None:
    check = check_of(patch) if patch.source == loader.BUILT_IN else None
    if not (check and check.compare):
        return None
    # A time is of use only where other code may serve.
    has_rival = patch.operation or check.release_may_serve
    timed = (check.timed_in_trial or check.timed) if has_rival else None
    return Probe(check.when, check.compare, timed, check.release_may_serve, check.tune)
