"""What `verify` and `bench` run for a patch."""

import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch

from ascend_patches.core import runtime
from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Patch

Step = Callable[[], object]


@dataclass(frozen=True)
class Case:
    name: str
    run: Step  # raises AssertionError on a mismatch


@dataclass(frozen=True)
class Workload:
    name: str
    step: Step
    # What happens between two steps of a server. It is not timed.
    between: Step = lambda: None


@dataclass(frozen=True)
class Check:
    cases: Callable[[torch.device], Iterable[Case]]
    # Built twice by `bench`: with the patch, and again without.
    workload: Callable[[torch.device], Workload] | None = None


def assert_close(actual: torch.Tensor, expected: torch.Tensor, ulps: float = 2) -> None:
    """Allow for rounding in the tensor's own dtype, and for nothing else."""
    tolerance = max(ulps * torch.finfo(actual.dtype).eps, 1e-5)
    torch.testing.assert_close(
        actual.cpu().float(), expected.cpu().float(), rtol=tolerance, atol=tolerance, equal_nan=True
    )


def assert_equal(actual: object, expected: object) -> None:
    if actual != expected:
        raise AssertionError(f"got {actual}, not {expected}")


def float_dtypes() -> list[torch.dtype]:
    bf16 = [] if runtime.profile.name == "310p" else [torch.bfloat16]
    return [torch.float32, torch.float16, *bf16]


def check_of(patch: Patch) -> Check | None:
    """A built-in patch's check is in its feature's folder. A site's patch may name a function
    of the device, which raises AssertionError on a mismatch.
    """
    if patch.check:
        named = pkgutil.resolve_name(str(patch.check))
        if isinstance(named, Check):
            return named
        return Check(lambda device: [Case(str(patch.check), partial(named, device))])
    if patch.source != loader.BUILT_IN:
        return None
    files = pkgutil.iter_modules(pkgutil.resolve_name(patch.feature).__path__)
    names = (f"{patch.feature}.{file.name}:CHECKS" for file in files if file.name[:5] == "check")
    tables = map(pkgutil.resolve_name, names)
    return cast(Check, next(table[patch.id] for table in tables if patch.id in table))
