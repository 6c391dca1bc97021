"""A patch's one description, in its feature's `check.py`: `CHECKS = {patch id: Check}`.

`verify`, `bench`, the self-check, the audit and the compile test all run from it. A server imports
that file as it binds a patch, so the file imports vLLM and Triton only inside its functions.
"""

import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import torch

from ascend_patches.core import runtime
from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Patch

Step = Callable[[], object]
# Some faults of the chip show only after several launches.
REPEATS = 12
VOCAB = 151_936


@dataclass(frozen=True)
class Model:
    """What an engine serves. A trial takes its shapes, so that it runs the same binaries."""

    device: torch.device
    vocab: int
    dtype: torch.dtype
    max_length: int
    uses: frozenset[str] = frozenset({"v1", "v2", "drafts", "mrope", "nans"})
    # The head's size, its sections, whether they interleave, and the heads of q and of k.
    rotary: tuple[Any, ...] = (128, (24, 20, 20), True, 4, 1)
    requests: int = 32  # in a timed step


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
    # A step that `bench` and the self-check time, with the patch and without.
    timed: Callable[[Model], Workload] | None = None
    _: KW_ONLY
    # The self-check's trial, which raises AssertionError on a mismatch with the reference.
    compare: Callable[[Model], None] | None = None
    when: Set[str] = frozenset()  # the trial is for a model that `uses` these
    # The release's own code is only slow, or `compare` shows its fault. So it may serve.
    release_may_serve: bool = False
    # Whether its kernels take such a model at all.
    has_kernel: Callable[[Model], bool] = lambda model: True
    # For the self-check, where `timed` is not of the model's shapes.
    timed_in_trial: Callable[[Model], Workload] | None = None
    # Measures fields of the profile's `Tiling` for the kernel.
    tune: Callable[[Model], dict[str, float]] | None = None
    # By the patch function that each one audits, as `file:function`.
    auditors: Mapping[str, Callable[..., object]] = field(default_factory=dict)

    @property
    def workload(self) -> Callable[[torch.device], Workload] | None:
        """`timed`, for a large model under a full load."""
        timed = self.timed
        return (lambda device: timed(_large_model(device))) if timed else None


def _large_model(device: torch.device) -> Model:
    rotary, requests = (128, (24, 20, 20), True, 32, 8), production_requests(device)
    return Model(device, VOCAB, float_dtypes()[-1], 4096, rotary=rotary, requests=requests)


def production_requests(device: torch.device) -> int:
    """Triton's interpreter would take minutes over a full batch."""
    return 4 if device.type == "cpu" else 256


def listed(
    table: Mapping[str, Callable[[torch.device], object]],
) -> Callable[[torch.device], list[Case]]:
    """The cases of a patch that has the same ones everywhere: functions of the device, by name."""
    return lambda device: [Case(name, partial(run, device)) for name, run in table.items()]


def check_of(patch: Patch) -> Check | None:
    """A site's patch may name a function of the device, which raises AssertionError if wrong."""
    if patch.check:
        named = pkgutil.resolve_name(str(patch.check))
        return named if isinstance(named, Check) else Check(listed({str(patch.check): named}))
    if patch.source != loader.BUILT_IN:
        return None
    checks: dict[str, Check] = pkgutil.resolve_name(f"{patch.feature}.check:CHECKS")
    return checks[patch.id]


def float_dtypes() -> list[torch.dtype]:
    bf16 = [] if runtime.profile.name == "310p" else [torch.bfloat16]
    return [torch.float32, torch.float16, *bf16]


def misses(actual: torch.Tensor, expected: torch.Tensor, ulps: float = 2) -> int:
    """Count the values that differ by more than the rounding of `actual`'s own dtype."""
    if actual.shape != expected.shape:
        raise AssertionError(f"got the shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    rounds = ulps and actual.is_floating_point()
    slack = max(ulps * torch.finfo(actual.dtype).eps, 1e-5) if rounds else 0
    # The 310P gives its largest number where other chips give infinity. No logit is near this.
    most = 1e4 if runtime.profile.name == "310p" and actual.is_floating_point() else torch.inf
    actual, expected = (tensor.cpu().float().clamp(-most, most) for tensor in (actual, expected))
    near = torch.isclose(actual, expected, slack, slack, equal_nan=True)
    return near.numel() - int(near.count_nonzero())


def assert_runs(
    runs: Sequence[Sequence[torch.Tensor]], expected: Sequence[torch.Tensor], ulps: float = 2
) -> None:
    """Each run's tensors are `expected`. A run that repeats the first stays on the device."""
    for number, run in enumerate(runs, 1):
        if number > 1 and all(map(torch.equal, run, runs[0])):
            continue
        if count := sum(misses(*pair, ulps) for pair in zip(run, expected, strict=True)):
            raise AssertionError(f"{count} values differ from the reference in run {number}")


def assert_close(actual: torch.Tensor, expected: torch.Tensor, ulps: float = 2) -> None:
    assert_runs([[actual]], [expected], ulps)


def assert_equal(actual: object, expected: object) -> None:
    if actual != expected:
        raise AssertionError(f"got {actual}, not {expected}")
