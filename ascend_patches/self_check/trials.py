"""Runs each contender of a patch against the reference, and times it."""

import gc
import importlib
import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from ascend_patches.core import runtime
from ascend_patches.core.gates import targets_of
from ascend_patches.core.registry.records import Patch
from ascend_patches.device.timing import median_microseconds, synchronize
from ascend_patches.errors import PatchError, summarise
from ascend_patches.harness.probe import Model, Probe
from ascend_patches.patching.manager import Manager
from ascend_patches.self_check.store import Store
from ascend_patches.self_check.verdicts import KERNEL, RELEASE, TORCH, Trial

_TIMED_STEPS = 9


def is_interpreted() -> bool:
    """Triton's interpreter says nothing of a kernel's speed."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def try_patch(
    manager: Manager, patch: Patch, probe: Probe, model: Model, store: Store
) -> dict[str, Trial]:
    assert manager.facts is not None
    try:
        for target in targets_of(patch, manager.facts):
            if not target.optional:
                importlib.import_module(target.symbol.module)
    except Exception as error:
        return {TORCH: Trial(f"does not load ({summarise(error)})", is_final=False)}
    states = {record.id: record.state for record in manager.snapshot()}
    if states[patch.id] != "applied":
        return {}
    capabilities = runtime.profile.capabilities
    contenders = [KERNEL, TORCH] if patch.operation and "triton" in capabilities else [TORCH]
    # The release's kernels need Triton, and something to keep them inside the grid limit.
    launches_safely = "grid_limit" not in capabilities or states.get("launch_grid") == "applied"
    if (
        probe.release_may_serve
        and "triton" in capabilities
        and launches_safely
        and not is_interpreted()
    ):
        contenders.append(RELEASE)
    trials = {}
    for contender in contenders:
        name = f"{patch.operation if contender == KERNEL else patch.id}.{contender}"
        if mark := store.abandoned_mark(name):
            problem = f"did not return in an earlier start (to try it again, delete {mark})"
            trials[contender] = Trial(problem, is_final=False)
            continue
        with _serving(manager, patch, contender), store.marked(name):
            trial = trials[contender] = _trial(probe, model, contender, manager.is_tuned)
            _check_device(model.device, name)
            if contender != RELEASE and not (runtime.calls[patch.id] or trial.problem):
                trials.pop(contender)  # this model never comes our way
        if not trials:
            break
    return trials


def _check_device(device: torch.device, name: str) -> None:
    """After some faults, every call of this process fails. Raising leaves the trial's mark."""
    try:
        synchronize(device)
    except Exception as error:
        raise PatchError(
            f"the self-check of {name} left the device unusable ({summarise(error)}). Start "
            "again: the next start leaves that code out."
        ) from error


def _trial(probe: Probe, model: Model, contender: str, is_tuned: bool) -> Trial:
    tiling, microseconds = {}, None
    try:
        probe.compare(model)
        if not is_interpreted():
            if probe.tune and contender == KERNEL and not is_tuned:
                tiling = probe.tune(model)
                runtime.retile(**tiling)
                probe.compare(model)  # other tiles make another binary
            if probe.workload:
                work = probe.workload(model)
                microseconds = median_microseconds(
                    work.step, model.device, work.between, _TIMED_STEPS
                )
        synchronize(model.device)
    except AssertionError as error:
        return Trial(f"gives wrong results ({summarise(error).partition(': ')[2]})")
    except Exception as error:
        return Trial(f"does not run ({summarise(error.__cause__ or error)})", is_final=False)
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
    gc.collect()
    if on_chip:
        torch.get_device_module(device).empty_cache()
        torch.get_device_module(device).reset_peak_memory_stats(device)
