"""Decides whether a patch applies, and to which targets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from packaging.specifiers import SpecifierSet

from ascend_patches.core.facts import Facts
from ascend_patches.core.profiles import CAPABILITIES
from ascend_patches.core.registry.records import Condition, Patch, Symbol, Target
from ascend_patches.core.settings import Settings
from ascend_patches.errors import PatchError


@dataclass(frozen=True)
class Decision:
    state: str  # pending, skipped or disabled
    reason: str
    targets: tuple[Target, ...] = ()
    # Skipped only because nobody has tested this release, which the user must hear of.
    untested: bool = False
    # Why the registry would skip the patch, had `force` not overridden that.
    overridden: str = ""
    gave_way: bool = False  # to a site's patch that replaces its target


def decide_all(patches: Iterable[Patch], facts: Facts, settings: Settings) -> dict[str, Decision]:
    decisions = {}
    replacers: dict[Symbol, tuple[Patch, Target]] = {}
    for patch in patches:
        decisions[patch.id] = decide(patch, facts, settings)
        for target in decisions[patch.id].targets:
            if target.action == "wrap":
                continue
            first, its_target = replacers.setdefault(target.symbol, (patch, target))
            is_shared = its_target == target and target.role == "bookkeeping"
            if first.since and patch.source != first.source:
                reason = f"{patch.id} replaces {target.symbol}"
                decisions[first.id] = Decision("skipped", reason, gave_way=True)
                replacers[target.symbol] = (patch, target)
            elif first is not patch and not is_shared:
                raise PatchError(
                    f"{first.id} ({first.source}) and {patch.id} ({patch.source}) both replace "
                    f"{target.symbol}. Set {first.toggle}=0 or {patch.toggle}=0, or make one "
                    "of them wrap it."
                )
    return decisions


def decide(patch: Patch, facts: Facts, settings: Settings) -> Decision:
    if not settings.enabled:
        return Decision("disabled", "ASCEND_PATCHES turns every patch off")
    if patch.id in settings.switched_off:
        return Decision("disabled", f"{patch.toggle} turns it off")
    if patch.id in settings.not_allowed:
        return Decision("disabled", "ASCEND_PATCHES_ONLY does not list it")
    if reason := _machine_objection(patch, facts):
        return Decision("skipped", reason)
    forced = patch.id in settings.forced
    skips = [skip for skip in patch.skips if holds(skip.when, facts)]
    for skip in skips:
        if not (forced and (skip.when.vllm or skip.when.vllm_ascend)):
            return Decision("skipped", skip.reason)
    if not forced and (objection := _version_objection(patch, facts)):
        return objection
    targets = targets_of(patch, facts)
    if all(target.optional for target in targets):
        return Decision("skipped", f"no such target: its entry has none for vLLM {facts.vllm} here")
    waiting = ", ".join(dict.fromkeys(t.symbol.module for t in targets if not t.optional))
    return Decision(
        "pending",
        f"will apply when {waiting} loads",
        targets,
        overridden=skips[0].reason if skips else "",
    )


def decide_service(
    service: Patch, facts: Facts, settings: Settings, active: Sequence[Patch]
) -> Decision:
    """A service runs whenever some patch does, even one that is forced on an untested release."""
    if not active:
        return Decision("skipped", "no patch applies")
    return decide(service, facts, replace(settings, forced=frozenset([service.id])))


def targets_of(patch: Patch, facts: Facts) -> tuple[Target, ...]:
    return tuple(
        target
        for target in patch.targets
        if holds(target.when, facts)
        and (target.symbol.package != "vllm_ascend" or facts.vllm_ascend)
    )


def holds(condition: Condition, facts: Facts) -> bool:
    ranges = ((condition.vllm, facts.vllm), (condition.vllm_ascend, facts.vllm_ascend))
    return (
        all(not span or (version is not None and version in span) for span, version in ranges)
        and (not condition.device or (facts.profile and facts.profile.name) in condition.device)
        and condition.needs <= facts.capabilities
        and not condition.without & facts.capabilities
    )


def describe_range(span: SpecifierSet) -> str:
    """Word a range with its lower bound first."""
    return ",".join(sorted(map(str, span), key=lambda clause: (clause[0] != ">", clause)))


def _machine_objection(patch: Patch, facts: Facts) -> str:
    if facts.profile is None:
        if facts.problems:
            return facts.problems[0].rstrip(".")
        return "no Ascend NPU was found. To try the patches without one, set ASCEND_PATCHES_DEVICE"
    if facts.vllm is None:
        return facts.why_no_vllm
    here = f"this machine ({facts.profile.name})"
    if patch.when.device and facts.profile.name not in patch.when.device:
        return f"is for the {' and the '.join(sorted(patch.when.device))}, not for {here}"
    for missing in sorted(patch.when.needs - facts.capabilities):
        return f"needs {CAPABILITIES[missing]}, which {here} lacks"
    for present in sorted(patch.when.without & facts.capabilities):
        return f"not needed: {here} has {CAPABILITIES[present]}"
    if patch.cann and (facts.cann not in patch.cann if facts.cann else facts.detected):
        found = str(facts.cann or "of an unknown version")
        return f"needs CANN {describe_range(patch.cann)}, and this is CANN {found}"
    return ""


def _version_objection(patch: Patch, facts: Facts) -> Decision | None:
    gates = [("vLLM", facts.vllm, patch.when.vllm, patch.tested_vllm)]
    if patch.depends_on_vllm_ascend:
        gates.append(
            ("vllm-ascend", facts.vllm_ascend, patch.when.vllm_ascend, patch.tested_vllm_ascend)
        )
    # A clone without tags builds as 0.1.devN.
    untagged = facts.vllm is not None and facts.vllm.release < (0, 2)
    # The patch's own range comes first, so that nobody is told to force it past that.
    for name, version, pinned, tested in gates:
        if version and version not in pinned and (version in tested or not untagged):
            return Decision("skipped", f"is for {name} {describe_range(pinned)}, not {version}")
    for name, version, _, tested in gates:
        if version and version not in tested:
            cure = (
                "For a source build, set VLLM_VERSION to the release that it follows"
                if untagged
                else "Upgrade ascend_patches, or run `ascend-patches drift` on this vLLM and "
                f"vllm-ascend together, and set {patch.toggle}=force only if it lists that as safe"
            )
            span = describe_range(tested)
            reason = f"{name} {version} is outside the tested range {span}. {cure}"
            return Decision("skipped", reason, untested=True)
    return None
