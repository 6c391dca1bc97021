"""Says which version labels can be trusted. Only behind the others is the code read."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from ascend_patches.core.facts import TITLES, Build, base_release, is_untagged, release_of
from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Patch

# The first that is set counts. VLLM_VERSION also steers vllm-ascend, so we never advise it.
OVERRIDES = {
    "vllm": ("ASCEND_PATCHES_VLLM", "VLLM_VERSION"),
    "vllm_ascend": ("ASCEND_PATCHES_VLLM_ASCEND",),
}
# What vLLM's own setup.py adds to a release's number. The official Ascend images have `+empty`.
_BUILD_TARGET = re.compile(r"empty|precompiled|[ctx]pu|(cu|rocm)\d+")


def labelled(package: str, label: str, environ: Mapping[str, str]) -> Build:
    for name in OVERRIDES[package]:
        if stated := environ.get(name, "").strip():
            return Build(package, label, base_release(stated, name), stated_by=name)
    return Build(package, label, release_of(label))


def identify(
    builds: Iterable[Build], built_in: Patch, examine: Callable[[Build], Build]
) -> tuple[Build, ...]:
    """Examine each build whose label is in doubt. Any built-in patch gives the tested range."""
    builds = tuple(builds)
    doubted = [b for b in builds if _is_odd(b) or is_newer(b.release, tested(built_in)[b.package])]
    # vllm-ascend is numbered after the vLLM that it runs on.
    if not doubted and len({build.release.release[:2] for build in builds}) > 1:
        doubted = [build for build in builds if not build.stated_by]
    return tuple(examine(build) if build in doubted else build for build in builds)


def tested(patch: Patch) -> dict[str, SpecifierSet]:
    return dict(zip(TITLES, (patch.tested_vllm, patch.tested_vllm_ascend), strict=True))


def is_newer(release: Version, span: SpecifierSet) -> bool:
    return any(clause.operator in ("<", "<=") and release not in clause for clause in span)


def _is_odd(build: Build) -> bool:
    if build.stated_by:
        return False
    if build.package == "vllm_ascend":
        known = map(loader.condition, ("ascend_v1_is_known", "ascend_v1_is_gone"))
        if not any(build.release in one.vllm_ascend for one in known):
            return True  # no release between those two was ever published
    with suppress(InvalidVersion):
        label = Version(build.label)
        is_a_vendors = bool(label.local and not _BUILD_TARGET.fullmatch(label.local))
        return label.is_devrelease or is_a_vendors or is_untagged(label)
    return True
