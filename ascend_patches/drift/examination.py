"""Examines a build of vLLM, of vllm-ascend or of both, for every patch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from packaging.version import Version

from ascend_patches.core.facts import base_release
from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Patch, Symbol
from ascend_patches.drift import references, sources
from ascend_patches.drift.baseline import Pin
from ascend_patches.drift.findings import ALARMS, STATES, Finding, judge
from ascend_patches.drift.package import TITLES, Package
from ascend_patches.drift.references import Reference, statements_of
from ascend_patches.drift.usage import Releases, symbols_of, untested, uses


@dataclass(frozen=True)
class Verdict:
    patch: Patch
    findings: tuple[Finding, ...]
    # The tested range that keeps the patch from applying, if one does.
    untested: str

    @property
    def state(self) -> str:
        return min((finding.state for finding in self.findings), key=STATES.index)

    @property
    def needs_attention(self) -> bool:
        return self.state in ALARMS or bool(self.untested)


class Examination:
    def __init__(
        self,
        package: Package,
        pins: Mapping[Version, Pin],
        against: Package | None = None,
        override: Version | None = None,
    ) -> None:
        self.package, self._pins, self._against = package, pins, against
        version = override or package.version
        self.note = f"VLLM_VERSION makes {package} count as {override}." if override else ""
        # A clone without tags calls itself 0.1.dev1.
        if version is None or (version.is_devrelease and version.release[:2] <= (0, 1)):
            version = references.best_match(package, pins)
            self.note = f"{package} is taken for {version}, the pinned release most like it."
        self.release = base_release(str(version), str(package))
        self._order = references.nearest_first(package, version, pins)

    def findings(self, patch: Patch, releases: Releases) -> list[Finding]:
        return [
            Finding(str(use.symbol), use.kind, "unused", use.unused)
            if use.unused
            else judge(self.package, use, self._reference(patch, use.symbol))
            for use in uses(patch, self.package.name, releases)
        ]

    def _reference(self, patch: Patch, symbol: Symbol) -> Reference | None:
        if self._against:
            return references.in_source(self._against, symbol, str(self._against))
        if patch.source == loader.BUILT_IN:
            return references.pinned(symbol, self._order, self._pins)
        if self._installed and statements_of(self._installed, symbol):
            return references.in_source(self._installed, symbol, f"installed {self._installed}")
        return None

    @cached_property
    def _installed(self) -> Package | None:
        found = sources.installed(self.package.name)
        # Comparing a folder with itself would prove nothing.
        return found if found and found.folder != self.package.folder else None


def releases_of(examinations: Sequence[Examination]) -> Releases:
    return {one.package.name: one.release for one in examinations}


def verdict_on(patch: Patch, examinations: Sequence[Examination]) -> Verdict:
    releases = releases_of(examinations)
    examined = [finding for one in examinations for finding in one.findings(patch, releases)]
    others = [
        Finding(str(name), kind, "not examined", f"in {TITLES.get(name.package, name.package)}")
        for name, kind in symbols_of(patch).items()
        if name.package not in releases
    ]
    return Verdict(patch, (*examined, *others), untested(patch, releases))
