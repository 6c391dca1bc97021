"""The self-check from end to end: trials, agreement between ranks, and what follows."""

import os
from collections.abc import Callable, Iterable, Sequence

from ascend_patches.core import runtime
from ascend_patches.core.manager import Manager
from ascend_patches.core.registry.records import Patch
from ascend_patches.device.self_check import trials, verdicts
from ascend_patches.device.self_check.probe import Model, probe_of
from ascend_patches.device.self_check.store import Store
from ascend_patches.device.self_check.verdicts import KERNEL, RELEASE, TORCH, Trials, Verdict

Gather = Callable[[Trials], Sequence[Trials]]


def at_start(manager: Manager, model: Model, gather: Gather) -> None:
    """`gather` exchanges trials between the ranks that must draw the same tokens."""
    assert manager.facts is not None
    store = Store(manager.facts, os.environ)
    # One card of a host may be faulty.
    key = (os.environ.get("ASCEND_RT_VISIBLE_DEVICES"), model.device.index, manager.is_tuned)
    key += tuple(sorted(x) if isinstance(x, frozenset) else x for x in vars(model).values())  # type: ignore[assignment]
    saved = store.load(key)
    own = _trials(manager, manager.patches, model, store, saved)
    found = _decide(manager, verdicts.combined(gather(own)))
    store.save(key, saved | own, found)
    if store.write_error:
        manager.notices.warn(
            f"the self-check cannot keep its verdict ({store.write_error}), so each start repeats "
            "it, and a kernel that hangs will hang again. Set XDG_CACHE_HOME to a writable folder."
        )
    if not manager.is_tuned:
        for each in own.values():
            trials.use_tiling(each[KERNEL].tiling if KERNEL in each else {})
    for patch in manager.patches:
        if patch.id in found:
            _follow(manager, patch, found[patch.id])
    manager.notices.raise_if_strict()


def afresh(manager: Manager, patches: Iterable[Patch], model: Model) -> dict[str, Verdict]:
    """For `verify`, which trusts no saved trial, and acts on no verdict."""
    assert manager.facts is not None
    return _decide(manager, _trials(manager, patches, model, Store(manager.facts, os.environ), {}))


def _trials(
    manager: Manager, patches: Iterable[Patch], model: Model, store: Store, saved: Trials
) -> Trials:
    active = {record.id for record in manager.status() if record.state in ("pending", "applied")}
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
    runtime.verdicts[patch.id] = verdict.text
    message = f"self-check of {patch.id}: {verdict.text}"
    if verdict.failure:
        runtime.fallbacks[patch.id] = verdict.failure
        manager.notices.complain(
            f"{message}. Please report it, with `ascend-patches verify --json`."
        )
    else:
        runtime.logger.info("ascend_patches: %s.", message)
    # A patch that steps aside keeps its bookkeeping, which must not launch a faulty kernel.
    if patch.operation and (verdict.serves == TORCH or verdict.failure):
        runtime.passed_over.add(patch.operation)
    if verdict.serves == RELEASE:
        state = "failed" if verdict.failure else "skipped"
        manager.suspend(patch.id, state, f"stepped aside after its self-check: {verdict.text}")
