"""Turns registry files into `Patch` records."""

import re
from collections.abc import Iterable
from pathlib import Path

import yaml

from ascend_patches.errors import PatchError
from ascend_patches.profiles import CAPABILITIES
from ascend_patches.registry.fields import Fields
from ascend_patches.registry.records import Condition, Patch, Skip, Target

BUILT_IN = Path(__file__).parent.parent / "patch_registry.yaml"
_FORMAT = "1"
_ACTIONS = ("replace", "wrap", "value")
_CONDITION_KEYS = ("vllm", "vllm_ascend", "needs", "without")
_TARGET_KEYS = ("target", "params", *_ACTIONS, "role", "optional", *_CONDITION_KEYS)
_PATCH_KEYS = (
    *("id", "symptom", "why", "upstream", "remove_when", "notes", "cann"),
    *("skip", "targets", "watches", "operation", "check", *_CONDITION_KEYS),
)


def load(site_files: Iterable[Path] = ()) -> tuple[Patch, ...]:
    """Read the built-in registry, then a site's own."""
    patches: dict[str, Patch] = {}
    for path in (BUILT_IN, *site_files):
        for entry, patch in _entries(path):
            if first := patches.get(patch.id):
                entry.fail(f"this id is already taken, in {first.source}. Choose another.", "id")
            patches[patch.id] = patch
    return tuple(patches.values())


def read(path: Path) -> list[Patch]:
    return [patch for _, patch in _entries(path)]


def _entries(path: Path) -> list[tuple[Fields, Patch]]:
    try:
        document = yaml.compose(path.read_bytes(), Loader=yaml.CBaseLoader)
    except OSError as error:
        raise PatchError(
            f"cannot read the registry {path}: {error.strerror}. Correct ASCEND_PATCHES_REGISTRY, "
            "and make sure that the file is on every node."
        ) from None
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise PatchError(
            f"{path} is not valid YAML: {problem}. Save it as UTF-8, use plain spaces (no tabs "
            "or non-breaking ones), and put version ranges in quotes."
        ) from None
    if document is None:
        raise PatchError(f"{path} is empty. A registry needs 'format: 1' and a 'patches' list.")
    # A newer format may have keys that we do not know, which are then no mistake.
    header = Fields(document, path, "top level", None)
    if header.text("format", _FORMAT) != _FORMAT:
        header.fail(f"this release reads format {_FORMAT} only. Upgrade ascend_patches.", "format")
    top = Fields(document, path, "top level", ("format", "tested", "patches"))
    if "patches" not in top:
        top.fail("'patches' is missing. Add the list.")
    tested = top.child("tested", ("vllm", "vllm_ascend"))
    entries = top.children("patches", _PATCH_KEYS, "entry")
    return [(entry, _patch(entry, tested)) for entry in entries]


def _patch(entry: Fields, tested: Fields) -> Patch:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", entry.text("id")):
        entry.fail("an id names a variable, so it takes only a-z, 0-9 and '_'.", "id")
    targets = tuple(map(_target, entry.children("targets", _TARGET_KEYS)))
    if all(target.optional for target in targets):
        entry.fail("'targets' needs at least one target that is not optional.", "targets")
    return Patch(
        id=entry.text("id"),
        source=entry.path,
        symptom=entry.text("symptom"),
        why=entry.text("why"),
        upstream=entry.text("upstream", ""),
        remove_when=entry.text("remove_when", ""),
        notes=entry.text("notes", ""),
        when=_condition(entry),
        tested_vllm=tested.versions("vllm"),
        tested_vllm_ascend=tested.versions("vllm_ascend"),
        cann=entry.versions("cann"),
        skips=tuple(
            Skip(_condition(skip), skip.text("reason"))
            for skip in entry.children("skip", ("reason", *_CONDITION_KEYS))
        ),
        targets=targets,
        watches=tuple(entry.symbol("watches", text) for text in entry.words("watches")),
        operation=entry.text("operation", "") or None,
        check=entry.symbol("check") if "check" in entry else None,
    )


def _target(entry: Fields) -> Target:
    actions = [action for action in _ACTIONS if action in entry]
    if len(actions) != 1:
        entry.fail("a target takes exactly one of 'replace', 'wrap' and 'value'.")
    if actions != ["value"] and "params" not in entry:
        entry.fail("'params' is missing. List the target's parameters, self included.")
    return Target(
        symbol=entry.symbol("target"),
        when=_condition(entry),
        action=actions[0],
        code=entry.symbol(actions[0]),
        params=entry.words("params") if "params" in entry else None,
        role=entry.choice("role", ("step", "upkeep", "traced"), "step"),
        optional=entry.flag("optional"),
    )


def _condition(entry: Fields) -> Condition:
    return Condition(
        vllm=entry.versions("vllm"),
        vllm_ascend=entry.versions("vllm_ascend"),
        needs=frozenset(entry.words("needs", CAPABILITIES)),
        without=frozenset(entry.words("without", CAPABILITIES)),
    )
