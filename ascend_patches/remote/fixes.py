"""Finds the patches that can fix a fault on a release, in the registry."""

from collections.abc import Collection

from ascend_patches.core.facts import release_of
from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Patch
from ascend_patches.diagnosis.cures import cure_by, machine_of


def patches_for(options: Collection[str], named: Collection[str], vllm: str | None) -> list[str]:
    """The API does not show the chip or the runner, so there may be one for each."""
    # A build that has no release's number could be any of them.
    is_known = vllm is not None and release_of(vllm) >= release_of("0.2")
    machine = machine_of({}, {"vllm": vllm} if vllm and is_known else {}, {})
    return [
        patch.id
        for patch in loader.load()
        if patch.id in named or _is_needed_by(patch, options)
        if cure_by(patch, machine, "", False).verdict != "does not apply"
    ]


def _is_needed_by(patch: Patch, options: Collection[str]) -> bool:
    return any(all(name.strip() in options for name in each.split("&&")) for each in patch.options)
