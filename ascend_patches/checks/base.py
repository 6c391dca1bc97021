"""What a registry entry's `check` points at."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ascend_patches import runtime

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


def float_dtypes() -> list[torch.dtype]:
    bf16 = [] if runtime.profile.name == "310p" else [torch.bfloat16]
    return [torch.float32, torch.float16, *bf16]


def call_with(function: Any, **offered: Any) -> Any:
    """Pass those of the arguments that this release's signature names."""
    wanted = inspect.signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in wanted})
