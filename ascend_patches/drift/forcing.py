"""Says which patches may be forced on a pair of releases, by asking the gates themselves.

`force` overrides a skip for a release that has the fix too, so an unchanged target is not enough.
"""

from collections.abc import Iterator

from ascend_patches.core.facts import Facts
from ascend_patches.core.gates import decide
from ascend_patches.core.profiles import PROFILES
from ascend_patches.core.registry.records import Patch
from ascend_patches.core.settings import Settings
from ascend_patches.drift.examination import Verdict
from ascend_patches.drift.package import TITLES
from ascend_patches.drift.usage import Releases


def safe_chips(verdict: Verdict, releases: Releases) -> list[str]:
    """The chips on which only the tested range holds the patch back, and nothing has changed."""
    # With both given, only other packages go unexamined, and no gate looks at their versions.
    if {finding.state for finding in verdict.findings} - {"unchanged", "unused", "not examined"}:
        return []
    patch = verdict.patch
    return [
        chip
        for chip, facts in _machines(releases)
        if decide(patch, facts, Settings()).untested
        and decide(patch, facts, _forced(patch)).state == "pending"
    ]


def harm_of_forcing(patch: Patch, releases: Releases) -> dict[str, list[str]]:
    """The skips that `force` would override, by reason, with the chips that each holds on."""
    chips: dict[str, list[str]] = {}
    for chip, facts in _machines(releases):
        if reason := decide(patch, facts, _forced(patch)).overridden:
            chips.setdefault(reason, []).append(chip)
    return chips


def _forced(patch: Patch) -> Settings:
    return Settings(forced=frozenset([patch.id]))


def _machines(releases: Releases) -> Iterator[tuple[str, Facts]]:
    """None without both packages: either may have the fix."""
    for chip, profile in PROFILES.items():
        if "ascend" in profile.capabilities and releases.keys() == TITLES.keys():
            yield chip, Facts(releases["vllm"], profile, releases["vllm_ascend"])
