"""Runs each contender of a patch against the reference, and times it."""

import gc
import importlib
import os
import random
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import torch

from ascend_patches.core import runtime
from ascend_patches.core.gates import targets_of
from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Patch
from ascend_patches.device.timing import median_microseconds, synchronize
from ascend_patches.errors import PatchError, summarise
from ascend_patches.harness.checks import Check, Model, check_of
from ascend_patches.patching.manager import Manager
from ascend_patches.self_check.store import Store
from ascend_patches.self_check.verdicts import KERNEL, RELEASE, TORCH, WRONG, Trial

_TIMED_STEPS = 9
# Once may be a pod that was stopped at that moment.
_STOPS_OF_A_HANG = 2
# torch_npu and torch's CPU allocator raise a plain RuntimeError.
_LACK_OF_MEMORY = re.compile("MemoryError|out of memory|can't allocate memory", re.IGNORECASE)


def is_interpreted() -> bool:
    """Triton's interpreter says nothing of a kernel's speed."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def trial_of(patch: Patch) -> Check | None:
    """The patch's check, if a start tries it, with the step that a start times."""
    check = check_of(patch) if patch.source == loader.BUILT_IN else None
    if not (check and check.compare):
        return None
    # A time is of use only where other code may serve.
    has_rival = patch.operation or check.release_may_serve
    return replace(check, timed=(check.timed_in_trial or check.timed) if has_rival else None)


def try_patch(
    manager: Manager, patch: Patch, check: Check, model: Model, marks: Store | None
) -> dict[str, Trial]:
    """A start gives `marks`, so that a kernel that hangs cannot hang every start."""
    assert manager.facts is not None
    try:
        for target in targets_of(patch, manager.facts):
            if not target.optional:
                importlib.import_module(target.symbol.module)
    except PatchError:
        raise
    except Exception as error:
        return {TORCH: Trial(f"does not load ({summarise(error)})", is_final=False)}
    states = {record.id: record.state for record in manager.snapshot()}
    if states[patch.id] != "applied":
        return {}
    capabilities = runtime.profile.capabilities
    has_kernel = patch.operation and "triton" in capabilities and check.has_kernel(model)
    contenders = [KERNEL, TORCH] if has_kernel else [TORCH]
    # Where we have a kernel, so has the release. It needs Triton, and must keep to the grid limit.
    launches_safely = "grid_limit" not in capabilities or states.get("launch_grid") == "applied"
    release_runs = not patch.operation or ("triton" in capabilities and launches_safely)
    if check.release_may_serve and release_runs:
        contenders.append(RELEASE)
    trials: dict[str, Trial] = {}
    for contender in contenders:
        if (
            contender == RELEASE
            and is_interpreted()
            and not all(t.problem for t in trials.values())
        ):
            break  # it could win only by its speed
        name = mark_name(patch, contender)
        stops = marks.stops(name) if marks else 0
        if stops >= _STOPS_OF_A_HANG and contender != TORCH:
            problem = (
                f"has stopped two starts in a row (`ascend-patches verify {patch.id}` retests it)"
            )
            trials[contender] = Trial(problem, is_final=False)
            continue
        if stops:
            manager.notices.warn(
                f"the last start ended during the self-check of {patch.id}, which is tried again. "
                f"If every start ends here, set {patch.toggle}=0."
            )
        with _serving(manager, patch, contender), marks.marked(name) if marks else nullcontext():
            trial = _trial(check, model, contender, manager.is_tuned)
            if trial.is_void:
                _free_memory(model.device)
                trial = _trial(check, model, contender, manager.is_tuned)
            _check_device(model.device, patch, contender)
            if contender != RELEASE and not (runtime.calls[patch.id] or trial.problem):
                break  # this model never comes our way
            trials[contender] = trial
    return trials


def mark_name(patch: Patch, contender: str) -> str:
    return f"{patch.operation if contender == KERNEL else patch.id}.{contender}"


def _check_device(device: torch.device, patch: Patch, contender: str) -> None:
    """After some faults, every call of this process fails. Raising leaves the trial's mark."""
    try:
        synchronize(device)
    except Exception as error:
        again = "A kernel that does this twice in a row stays out, so start again, or set"
        raise PatchError(
            f"the self-check of {patch.id} ({contender}) left the device unusable "
            f"({summarise(error)}). {'Set' if contender == TORCH else again} {patch.toggle}=0."
        ) from error


def _trial(check: Check, model: Model, contender: str, is_tuned: bool) -> Trial:
    assert check.compare
    tiling, microseconds = {}, None
    try:
        check.compare(model)
        if not is_interpreted():
            if check.tune and contender == KERNEL and not is_tuned:
                tiling = check.tune(model)
                runtime.retile(**tiling)
                check.compare(model)  # other tiles make another binary
            if check.timed:
                work = check.timed(model)
                microseconds = median_microseconds(
                    work.step, model.device, work.between, _TIMED_STEPS
                )
        synchronize(model.device)
    except AssertionError as error:
        return Trial(f"{WRONG} ({summarise(error).partition(': ')[2]})")
    except Exception as error:
        cause = summarise(error.__cause__ or error)
        if _LACK_OF_MEMORY.search(cause):
            return Trial(f"could not be tried ({cause})", is_final=False, is_void=True)
        return Trial(f"does not run ({cause})", is_final=False)
    return Trial("", microseconds, tiling)


@contextmanager
def _serving(manager: Manager, patch: Patch, contender: str) -> Iterator[None]:
    """No other kernel runs, none falls back, and nothing is counted or logged."""
    idle = {other.operation for other in manager.patches if other.operation}
    if contender == KERNEL:
        idle.remove(str(patch.operation))
    with runtime.on_trial(), runtime.in_torch(idle), ExitStack() as stack:
        if contender == RELEASE:
            manager.suspend(patch.id, "applied", "on trial")
            stack.callback(manager.resume, patch.id)
        yield


@contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Leave the engine's generators, and the memory that it is about to profile, as they were."""
    states = random.getstate(), np.random.get_state()
    on_chip = device.type != "cpu"
    with torch.random.fork_rng([device] * on_chip, device_type=device.type if on_chip else "cuda"):
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
    _free_memory(device)


def _free_memory(device: torch.device) -> None:
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
        torch.get_device_module(device).reset_peak_memory_stats(device)
