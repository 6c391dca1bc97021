"""Decides whether a patch applies, and to which targets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from packaging.specifiers import SpecifierSet

from ascend_patches.core.facts import TITLES, Build, Facts, Read, is_untagged
from ascend_patches.core.labels import OVERRIDES, is_newer, tested
from ascend_patches.core.profiles import CAPABILITIES
from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Condition, Patch, Symbol, Target
from ascend_patches.core.settings import Settings
from ascend_patches.errors import PatchError


@dataclass(frozen=True)
class Decision:
    state: str  # pending, skipped or disabled
    reason: str
    targets: tuple[Target, ...] = ()
    # Skipped only because nobody has tested this code.
    untested: bool = False
    # Skipped only because a site's patch has taken one of its targets.
    replaced: bool = False
    # Why the registry would skip the patch, had `force` not overridden that.
    overridden: str = ""

    @property
    def loss(self) -> str | None:
        """Why a patch that this machine should have is skipped. The user must hear of it."""
        return self.reason if self.untested or self.replaced else None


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
                reason = (
                    f"{patch.id} ({patch.source}) replaces {target.symbol}, so this fix is lost. "
                    f"Make {patch.id} wrap it, or set {first.toggle}=0 to accept that"
                )
                decisions[first.id] = Decision("skipped", reason, replaced=True)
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
    if reason := machine_mismatch(patch, facts):
        return Decision("skipped", reason)
    forced = patch.id in settings.forced
    # No range says anything of such a build, so this comes before them all.
    if not forced and (reason := _unknown_release(patch, facts)):
        return Decision("skipped", reason, untested=True)
    skips = [skip for skip in patch.skips if holds(skip.when, facts)]
    for skip in skips:
        if not (forced and (skip.when.vllm or skip.when.vllm_ascend)):
            return Decision("skipped", skip.reason)
    if not forced and (reason := _other_release(patch, facts)):
        return Decision("skipped", reason)
    targets = targets_of(patch, facts)
    if all(target.optional for target in targets):
        return Decision("skipped", f"no such target: its entry has none for vLLM {facts.vllm} here")
    # This comes last, so that nobody is told to force a patch past its own range.
    if not forced and (reason := _untested_code(patch, facts)):
        return Decision("skipped", reason, untested=True)
    waiting = ", ".join(dict.fromkeys(t.symbol.module for t in targets if not t.optional))
    return Decision(
        "pending",
        f"will apply when {waiting} loads",
        targets,
        overridden=skips[0].reason if skips else "",
    )


def decide_service(
    service: Patch, facts: Facts, settings: Settings, wanted: Sequence[Patch]
) -> Decision:
    """A service runs, on any release, whenever some patch applies or is a loss to report."""
    if not wanted:
        return Decision("skipped", "no patch applies")
    return decide(service, facts, replace(settings, forced=frozenset([service.id])))


def targets_of(patch: Patch, facts: Facts) -> tuple[Target, ...]:
    return tuple(
        target
        for target in patch.targets
        if holds(target.when, facts)
        and (target.symbol.package != "vllm_ascend" or facts.vllm_ascend)
    )


def relied_on(patch: Patch, targets: Iterable[Target]) -> dict[Symbol, str]:
    """Each symbol once, with its kind: target, watch or use."""
    whole = dict.fromkeys((target.symbol for target in targets), "target")
    whole |= {symbol: "watch" for symbol in patch.watches if symbol not in whole}
    return whole | {Read(s.module, s.path): "use" for s in patch.uses if s not in whole}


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


def machine_mismatch(patch: Patch, facts: Facts) -> str:
    if facts.profile is None:
        if facts.problems:
            return facts.problems[0].rstrip(".")
        return "no Ascend NPU was found. To try the patches without one, set ASCEND_PATCHES_DEVICE"
    if facts.vllm is None:
        return "vLLM is not installed"
    here = f"this machine ({facts.profile.name})"
    if patch.when.device and facts.profile.name not in patch.when.device:
        return f"is for the {'/'.join(sorted(patch.when.device))}, not for {here}"
    for missing in sorted(patch.when.needs - facts.capabilities):
        return f"needs {CAPABILITIES[missing]}, which {here} lacks"
    for present in sorted(patch.when.without & facts.capabilities):
        return f"not needed: {here} has {CAPABILITIES[present]}"
    if patch.cann and (facts.cann not in patch.cann if facts.cann else facts.detected):
        found = str(facts.cann or "of an unknown version")
        return f"needs CANN {describe_range(patch.cann)}, and this is CANN {found}"
    return ""


def _builds_under(patch: Patch, facts: Facts) -> list[Build]:
    """vLLM, and vllm-ascend too if the patch names any of its code or its releases."""
    named = {symbol.package for symbol in relied_on(patch, patch.targets)}
    packages = TITLES if patch.when.vllm_ascend or "vllm_ascend" in named else ["vllm"]
    return [build for package in packages if (build := facts.build(package))]


def _unknown_release(patch: Patch, facts: Facts) -> str:
    for build in _builds_under(patch, facts):
        if is_untagged(build.release) and build.release not in tested(patch)[build.package]:
            return (
                f"{build} names no release, and its code is not known to be that of one. Set "
                f"{OVERRIDES[build.package][0]} to the release that it follows"
            )
    return ""


def _other_release(patch: Patch, facts: Facts) -> str:
    for build in _builds_under(patch, facts):
        if build.release not in (span := getattr(patch.when, build.package)):
            return f"is for {TITLES[build.package]} {describe_range(span)}, not {build.release}"
    return ""


def _untested_code(patch: Patch, facts: Facts) -> str:
    """The words are the same for every patch, so that one warning can name them all."""
    is_pinned = patch.source == loader.BUILT_IN
    for build in _builds_under(patch, facts):
        span = tested(patch)[build.package]
        is_compared = is_pinned and build.pin and is_newer(build.release, span)
        if build.release not in span and not is_compared:
            cure = (
                "Upgrade ascend_patches. A start on a newer release reads its code, and applies "
                "the patch if that is unchanged: `ascend-patches drift` says so beforehand"
                if is_pinned
                else "Run `ascend-patches drift` on this vLLM and vllm-ascend together, and set "
                f"{patch.toggle}=force only if it lists that as safe"
            )
            outside = f"is outside the tested range {describe_range(span)}"
            return f"{TITLES[build.package]} {build.release} {outside}. {cure}"
    changed = [build for build in facts.builds if build.changed] if is_pinned else []
    if any(build.changed & relied_on(patch, targets_of(patch, facts)).keys() for build in changed):
        return (
            f"code that the patch relies on has changed in {' or '.join(map(str, changed))}, so "
            "that code serves unpatched. Upgrade ascend_patches. Or read the changes with "
            f"`ascend-patches drift`, and set {patch.toggle} to force or to 0"
        )
    return ""
