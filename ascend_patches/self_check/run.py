"""The self-check from end to end: trials, agreement between ranks, and what follows."""

import os
from collections.abc import Callable, Iterable, Sequence

from ascend_patches.core import runtime
from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Patch
from ascend_patches.harness.probe import Model, probe_of
from ascend_patches.patching.manager import Manager
from ascend_patches.self_check import trials, verdicts
from ascend_patches.self_check.store import Store
from ascend_patches.self_check.verdicts import KERNEL, RELEASE, TORCH, Trials, Verdict

Gather = Callable[[Trials], Sequence[Trials]]


def at_start(manager: Manager, model: Model, gather: Gather) -> None:
    """`gather` exchanges trials between the ranks that must draw the same tokens."""
    assert manager.facts is not None
    store, active = Store(manager.facts, os.environ), _active(manager)
    key = (
        # One card of a host may be faulty.
        (os.environ.get("ASCEND_RT_VISIBLE_DEVICES"), model.device.index),
        {**vars(model), "uses": sorted(model.uses)},
        # These choose the contenders, and what runs inside each.
        (sorted(active), sorted(runtime.profile.capabilities)),
        (manager.is_tuned, trials.is_interpreted()),
    )
    saved = store.load(key)
    own = _trials(manager, manager.patches, model, store, saved)
    # A patch with nothing to try may still change tokens, and nodes may differ in their settings.
    untried: Trials = {
        patch.id: {}
        for patch in manager.patches
        if patch.id in active and patch.source == loader.BUILT_IN and not patch.operation
    }
    found = _decide(manager, verdicts.combined(gather(untried | own)))
    store.save(key, saved | own, found)
    if store.write_error:
        manager.notices.warn(
            f"the self-check cannot keep its verdict ({store.write_error}), so each start repeats "
            "it, and a kernel that hangs will hang again. Set XDG_CACHE_HOME to a writable folder."
        )
    if not manager.is_tuned:
        for each in own.values():
            runtime.retile(**each[KERNEL].tiling if KERNEL in each else {})
    for patch in manager.patches:
        if patch.id in found:
            _follow(manager, patch, found[patch.id])
    manager.notices.raise_if_strict()


def afresh(manager: Manager, patches: Iterable[Patch], model: Model) -> dict[str, Verdict]:
    """For `verify`, which trusts no saved trial, and acts on no verdict."""
    assert manager.facts is not None
    return _decide(manager, _trials(manager, patches, model, Store(manager.facts, os.environ), {}))


def _active(manager: Manager) -> set[str]:
    return {record.id for record in manager.status() if record.state in ("pending", "applied")}


def _trials(
    manager: Manager, patches: Iterable[Patch], model: Model, store: Store, saved: Trials
) -> Trials:
    active = _active(manager)
    probes = {patch: probe_of(patch) for patch in patches if patch.id in active}
    wanted = {patch: probe for patch, probe in probes.items() if probe and probe.when <= model.uses}
    found = {patch.id: saved[patch.id] for patch in wanted if patch.id in saved}
    if len(found) < len(wanted):
        with trials.undisturbed(model.device):
            for patch, probe in wanted.items():
                if patch.id not in found:
                    found[patch.id] = trials.try_patch(manager, patch, probe, model, store)
    return found


def _decide(manager: Manager, found: Trials) -> dict[str, Verdict]:
    return verdicts.decide(found, {patch.id: patch.operation for patch in manager.patches})


def _follow(manager: Manager, patch: Patch, verdict: Verdict) -> None:
    runtime.note_verdict(patch.id, verdict.text)
    message = f"self-check of {patch.id}: {verdict.text}"
    if verdict.failure:
        runtime.note_fallback(patch.id, verdict.failure)
        manager.notices.complain(
            f"{message}. Please report it, with `ascend-patches verify --json`."
        )
    else:
        runtime.logger.info("ascend_patches: %s.", message)
    # A patch that is only slower keeps its bookkeeping, which must not launch a faulty kernel.
    if patch.operation and (verdict.serves == TORCH or KERNEL not in verdict.right):
        runtime.pass_over({*runtime.passed_over, patch.operation})
    if verdict.serves == RELEASE:
        step_aside = manager.suspend if verdict.right else manager.end
        state = "failed" if verdict.failure else "skipped"
        step_aside(patch.id, state, f"stepped aside after its self-check: {verdict.text}")
