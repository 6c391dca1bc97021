"""Examines a build of vLLM, of vllm-ascend or of both, for every patch.

What matters on a release is what the gates say, on any machine that could run it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import starmap

from packaging.version import Version

from ascend_patches.core.facts import TITLES, Build, Facts
from ascend_patches.core.gates import decide, machine_mismatch, relied_on, targets_of
from ascend_patches.core.profiles import PROFILES
from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Patch, Symbol
from ascend_patches.core.settings import Settings
from ascend_patches.drift.baseline import Pin
from ascend_patches.drift.findings import ALARMS, STATES, Finding, Use, judge
from ascend_patches.drift.package import Package
from ascend_patches.drift.recognition import installed
from ascend_patches.drift.references import Reference, in_source, nearest_pins, statements_of
from ascend_patches.drift.sources import version_in


@dataclass(frozen=True)
class Verdict:
    patch: Patch
    findings: tuple[Finding, ...]
    # By chip: why a start would skip the patch as untested, if it would.
    untested: Mapping[str, str]

    @property
    def state(self) -> str:
        return min((finding.state for finding in self.findings), key=STATES.index)

    @property
    def needs_attention(self) -> bool:
        return self.state in ALARMS or bool(self.untested)


@dataclass
class Examination:
    build: Build
    package: Package
    pins: Mapping[Version, Pin]
    against: Package | None = None

    def reference(self, patch: Patch, symbol: Symbol) -> Reference | None:
        if self.against:
            return in_source(self.against, symbol, str(self.against))
        if patch.source == loader.BUILT_IN:
            label, pin = f"pinned {TITLES[symbol.package]} {self._pin}", self.pins[self._pin]
            return Reference(label, pin[symbol], symbol) if symbol in pin else None
        if self._installed and statements_of(self._installed, symbol):
            return in_source(self._installed, symbol, f"installed {self._installed}")
        return None

    @cached_property
    def _pin(self) -> Version:
        return self.build.pin or nearest_pins(self.build, self.pins)[0]

    @cached_property
    def _installed(self) -> Package | None:
        found = installed(self.package.name)
        # Comparing a folder with itself would prove nothing.
        if found is None or found.root.samefile(self.package.root):
            return None
        return replace(found, version=version_in(found.root, found.name))


def machines(examinations: Sequence[Examination]) -> list[Facts]:
    """Every chip with these builds. A package that was not given is assumed to be unchanged."""
    given = {one.build.package: one.build for one in examinations}
    # vllm-ascend is numbered after the vLLM that it runs on. vLLM also runs without it.
    same = examinations[0].build.release
    vllm, vllm_ascend = (given.get(name) or Build(name, "", same, pin=same) for name in TITLES)
    plugins = [vllm_ascend] if "vllm_ascend" in given else [vllm_ascend, None]
    return [
        Facts(
            vllm.release,
            replace(profile, capabilities=profile.capabilities | {"cann_libdevice"}),
            plugin.release if plugin else None,
            chip=name,
            builds=(vllm, plugin) if plugin else (vllm,),
        )
        for plugin in plugins
        for name, profile in PROFILES.items()
        if "ascend" in profile.capabilities
    ]


def verdict_on(patch: Patch, examinations: Sequence[Examination]) -> Verdict:
    # A reason for a release says more than one for a chip, so those machines come first.
    everywhere = sorted(machines(examinations), key=lambda f: bool(machine_mismatch(patch, f)))
    decisions = [(facts, decide(patch, facts, Settings())) for facts in everywhere]
    in_use = [facts for facts, d in decisions if d.state == "pending" or d.untested]
    live = dict.fromkeys(target for facts in in_use for target in targets_of(patch, facts))
    needed = relied_on(patch, live) if in_use else {}
    unused = "no machine binds it on this release" if in_use else decisions[0][1].reason
    examined = {one.package.name: one for one in examinations}

    def finding(symbol: Symbol, kind: str) -> Finding:
        if (one := examined.get(symbol.package)) is None:
            where = TITLES.get(symbol.package, symbol.package)
            return Finding(str(symbol), kind, "not examined", f"in {where}")
        if symbol not in needed:
            return Finding(str(symbol), kind, "unused", unused)
        use = Use(symbol, needed[symbol], tuple(t for t in live if t.symbol == symbol))
        return judge(one.package, use, one.reference(patch, symbol))

    findings = starmap(finding, (relied_on(patch, patch.targets) | needed).items())
    untested = {facts.chip: d.reason for facts, d in decisions if d.untested}
    return Verdict(patch, tuple(findings), untested)
