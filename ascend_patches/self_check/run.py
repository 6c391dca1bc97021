"""The self-check from end to end: trials, agreement between ranks, and what follows."""

import os
from collections.abc import Callable, Iterable, Sequence

from ascend_patches.core import runtime
from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Patch
from ascend_patches.harness.checks import Model
from ascend_patches.patching.manager import Manager
from ascend_patches.self_check import trials, verdicts
from ascend_patches.self_check.isolation import as_a_lone_rank
from ascend_patches.self_check.store import Store
from ascend_patches.self_check.verdicts import KERNEL, RELEASE, TORCH, Trials, Verdict

Gather = Callable[[Trials], Sequence[Trials]]


def at_start(manager: Manager, model: Model, gather: Gather) -> None:
    """`gather` exchanges trials between the ranks that must draw the same tokens."""
    assert manager.facts is not None
    card = os.environ.get("ASCEND_RT_VISIBLE_DEVICES"), model.device.index
    store, active = Store(manager.facts, os.environ, card), _active(manager)
    key = (
        {**vars(model), "uses": sorted(model.uses)},
        # These choose the contenders, and what runs inside each.
        (sorted(active), sorted(runtime.profile.capabilities)),
        (manager.is_tuned, trials.is_interpreted()),
    )
    saved = store.load(key)
    own = _trials(manager, active.values(), model, store, saved)
    # A patch with nothing to try may still change tokens, and nodes may differ in their settings.
    untried: Trials = {
        patch.id: {}
        for patch in active.values()
        if patch.source == loader.BUILT_IN and not patch.operation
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
    manager.notices.raise_if_stopped()


def afresh(manager: Manager, patches: Iterable[Patch], model: Model) -> dict[str, Verdict]:
    """For `verify`, which trusts no saved trial. A kernel that returns may serve again."""
    assert manager.facts is not None
    store, found = Store(manager.facts, os.environ), _trials(manager, patches, model, None, {})
    for patch in manager.patches:
        for contender, trial in found.get(patch.id, {}).items():
            if not trial.problem:
                store.forgive(trials.mark_name(patch, contender))
    return _decide(manager, found)


def _active(manager: Manager) -> dict[str, Patch]:
    ids = {record.id for record in manager.status() if record.state in ("pending", "applied")}
    return {patch.id: patch for patch in manager.patches if patch.id in ids}


def _trials(
    manager: Manager, patches: Iterable[Patch], model: Model, marks: Store | None, saved: Trials
) -> Trials:
    checks = {patch: trials.trial_of(patch) for patch in patches}
    wanted = {patch: check for patch, check in checks.items() if check and check.when <= model.uses}
    found = {patch.id: saved[patch.id] for patch in wanted if patch.id in saved}
    if len(found) < len(wanted):
        with trials.undisturbed(model.device), as_a_lone_rank():
            for patch, check in wanted.items():
                if patch.id not in found:
                    found[patch.id] = trials.try_patch(manager, patch, check, model, marks)
    return found


def _decide(manager: Manager, found: Trials) -> dict[str, Verdict]:
    operations = {patch.id: patch.operation for patch in manager.patches}
    return verdicts.decide(found, operations, [p.id for p in manager.patches if manager.needs(p)])


def _follow(manager: Manager, patch: Patch, verdict: Verdict) -> None:
    runtime.note_verdict(patch.id, verdict.text)
    message = f"self-check of {patch.id}: {verdict.text}"
    if verdict.failure:
        runtime.note_fallback(patch.id, verdict.failure)
    if not verdict.serves:
        manager.end(patch.id, "failed", message)
        manager.lose(patch.id, f"in its self-check, {verdict.failure}")
    if verdict.failure:
        manager.notices.complain(f"{message}. Please report it, with `ascend-patches report`.")
    else:
        runtime.logger.info("ascend_patches: %s.", message)
    # A patch that is only slower keeps its bookkeeping, which must not launch a faulty kernel.
    if patch.operation and (verdict.serves == TORCH or KERNEL not in verdict.right):
        runtime.pass_over({*runtime.passed_over, patch.operation})
    if verdict.serves == RELEASE:
        leave = manager.suspend if verdict.right else manager.end
        state = "failed" if verdict.failure else "skipped"
        leave(patch.id, state, f"fell back to vLLM after its self-check: {verdict.text}")
