"""Turns registry files into `Patch` records."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from ascend_patches.core.registry import order
from ascend_patches.core.registry.document import Document
from ascend_patches.core.registry.order import Entry
from ascend_patches.core.registry.records import Condition, File, Patch, Skip

BUILT_IN = Path(__file__).parents[2] / "patch_registry.yaml"
_FORMAT = "1"
_FILE, _SKIP, _PATCH = TypeAdapter(File), TypeAdapter(Skip), TypeAdapter(Patch)


def load(site_files: Iterable[Path] = ()) -> tuple[Patch, ...]:
    """The built-in patches and then a site's own, each after those that it wraps."""
    built_in = order.of_built_in(_built_in().patches)
    taken = {patch.id: patch for patch in built_in}
    of_sites = []
    for entry in (entry for path in site_files for entry in _Registry(path).patches):
        if first := taken.get(entry.patch.id):
            if not first.since:
                entry.fail("id", f"this id is already taken, in {first.source}. Choose another.")
            entry = entry._replace(patch=replace(entry.patch, displaces=True))
        taken[entry.patch.id] = entry.patch
        of_sites.append(entry)
    kept = [patch for patch in built_in if taken[patch.id] is patch]
    return (*kept, *order.of_sites(of_sites, kept))


def read(path: Path) -> list[Patch]:
    return [entry.patch for entry in _Registry(path).patches]


def condition(name: str) -> Condition:
    """One of the built-in registry's named conditions, for code that needs the same fact."""
    return _built_in().named[name].when


def services() -> list[Patch]:
    """The package's own hooks. They are declared and bound as patches are, but fix nothing."""
    return order.of_built_in(_built_in().services)


@functools.cache
def _built_in() -> "_Registry":
    return _Registry(BUILT_IN)


class _Registry:
    def __init__(self, path: Path) -> None:
        document = self._document = Document(path)
        top = document.content if isinstance(document.content, dict) else {}
        # A newer format may have keys that we do not know, which are then no mistake.
        if str(top.get("format", "")).strip() not in ("", _FORMAT):
            problem = f"this release reads format {_FORMAT} only. Upgrade ascend_patches."
            document.fail(("format",), problem)
        if "services" in top and path != BUILT_IN:
            document.fail(("services",), "'services' is for the built-in registry. Use 'patches'.")
        self._file = document.read(_FILE, document.content, ())
        self.named: dict[str, Skip] = {}
        for name, given in self._file.conditions.items():
            if isinstance(given, dict) and not str(given.get("reason", "")).strip():
                given = {**given, "reason": name.replace("_", " ")}
            self.named[name] = document.read(_SKIP, given, ("conditions", name), self.named)
        self.patches, self.services = self._entries("patches"), self._entries("services")

    def _entries(self, section: str) -> list[Entry]:
        document, entries = self._document, []
        for index, given in enumerate(getattr(self._file, section)):
            patch = document.read(_PATCH, given, (section, index), self.named)
            # A hook that patches share brings its own.
            uses = (*patch.uses, *(name for target in patch.targets for name in target.uses))
            patch = replace(
                patch,
                source=document.path,
                tested_vllm=self._file.tested.vllm,
                tested_vllm_ascend=self._file.tested.vllm_ascend,
                since=patch.since if document.path == BUILT_IN else "",
                uses=tuple(dict.fromkeys(uses)),
            )
            entries.append(Entry(patch, document, (section, index)))
        return entries
