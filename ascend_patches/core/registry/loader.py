"""Turns registry files into `Patch` records."""

import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import yaml

from ascend_patches.core.profiles import CAPABILITIES, PROFILES, UNKNOWN_ASCEND
from ascend_patches.core.registry.document import compose
from ascend_patches.core.registry.fields import Fields
from ascend_patches.core.registry.records import EFFECTS, Condition, Patch, Skip, Target

BUILT_IN = Path(__file__).parents[2] / "patch_registry.yaml"
_FORMAT = "1"
_ACTIONS = ("replace", "wrap", "value")
_CONDITION_KEYS = ("vllm", "vllm_ascend", "device", "needs", "without", "when")
_SKIP_KEYS = ("reason", *_CONDITION_KEYS)
_TARGET_KEYS = ("target", "params", *_ACTIONS, "role", "optional", "uses", *_CONDITION_KEYS)
_PATCH_KEYS = (
    *("id", "effect", "summary", "symptom", "errors", "why", "upstream", "remove_when", "notes"),
    *("restart", "options", "cann", "since", "skip", "unused", *_CONDITION_KEYS),
    *("targets", "watches", "uses", "operation", "check"),
)
Named = Mapping[str, Skip]


def load(site_files: Iterable[Path] = ()) -> tuple[Patch, ...]:
    """Read the built-in registry, then a site's own."""
    patches: dict[str, Patch] = {}
    for path in (BUILT_IN, *site_files):
        for entry, patch in _entries(path):
            if (first := patches.pop(patch.id, None)) and not first.since:
                entry.fail(f"this id is already taken, in {first.source}. Choose another.", "id")
            patches[patch.id] = patch
    return tuple(patches.values())


def read(path: Path) -> list[Patch]:
    return [patch for _, patch in _entries(path)]


@functools.cache
def condition(name: str) -> Condition:
    """One of the built-in registry's named conditions, for code that needs the same fact."""
    return _named(Fields(_built_in(), BUILT_IN, "top level", None))[name].when


def services() -> list[Patch]:
    """The package's own hooks. They are declared and bound as patches are, but fix nothing."""
    return [service for _, service in _entries(BUILT_IN, "services")]


@functools.cache
def _built_in() -> yaml.Node:
    return compose(BUILT_IN)


def _entries(path: Path, section: str = "patches") -> list[tuple[Fields, Patch]]:
    document = _built_in() if path == BUILT_IN else compose(path)
    # A newer format may have keys that we do not know, which are then no mistake.
    header = Fields(document, path, "top level", None)
    if header.text("format", _FORMAT) != _FORMAT:
        header.fail(f"this release reads format {_FORMAT} only. Upgrade ascend_patches.", "format")
    top = Fields(
        document,
        path,
        "top level",
        ("format", "tested", "conditions", "patches", *["services"] * (path == BUILT_IN)),
    )
    if "patches" not in top:
        top.fail("'patches' is missing. Add the list.")
    tested, named = top.child("tested", ("vllm", "vllm_ascend")), _named(top)
    entries = top.children(section, _PATCH_KEYS, "entry")
    return [(entry, _patch(entry, tested, named)) for entry in entries]


def _named(top: Fields) -> Named:
    conditions = top.child("conditions", None)
    named: dict[str, Skip] = {}
    for name in conditions:
        fields = conditions.child(name, _SKIP_KEYS, f"condition {name}")
        named[name] = Skip(_condition(fields, named), fields.text("reason", name.replace("_", " ")))
    return named


def _patch(entry: Fields, tested: Fields, named: Named) -> Patch:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", entry.text("id")):
        entry.fail("an id names a variable, so it takes only a-z, 0-9 and '_'.", "id")
    hooks = list(entry.children("targets", _TARGET_KEYS))
    targets = tuple(_target(hook, named) for hook in hooks)
    if all(target.optional for target in targets):
        entry.fail("'targets' needs at least one target that is not optional.", "targets")
    return Patch(
        id=entry.text("id"),
        source=entry.path,
        effect=_effect(entry),
        summary=entry.text("summary", ""),
        symptom=entry.text("symptom"),
        options=entry.words("options"),
        errors=entry.words("errors"),
        why=entry.text("why"),
        upstream=entry.text("upstream", ""),
        remove_when=entry.text("remove_when", ""),
        restart=entry.text("restart", ""),
        notes=entry.text("notes", ""),
        when=_condition(entry, named),
        tested_vllm=tested.versions("vllm"),
        tested_vllm_ascend=tested.versions("vllm_ascend"),
        cann=entry.versions("cann"),
        skips=_skips(entry, "skip", named),
        unused=_skips(entry, "unused", named),
        since=entry.text("since", "") if entry.path == BUILT_IN else "",
        targets=targets,
        watches=entry.symbols("watches"),
        # A hook that patches share brings its own.
        uses=tuple(dict.fromkeys(name for one in (entry, *hooks) for name in one.symbols("uses"))),
        operation=entry.text("operation", "") or None,
        check=entry.symbol("check") if "check" in entry else None,
    )


def _skips(entry: Fields, key: str, named: Named) -> tuple[Skip, ...]:
    return tuple(
        named[skip] if isinstance(skip, str) else Skip(_condition(skip, named), skip.text("reason"))
        for skip in entry.names_or_children(key, named, _SKIP_KEYS)
    )


def _effect(entry: Fields) -> str:
    """The words that `status` shows may be written too."""
    keys = {words: key for key, words in EFFECTS.items()}
    effect = entry.choice("effect", [*EFFECTS, *keys], "") if "effect" in entry else ""
    return keys.get(effect, effect)


def _target(entry: Fields, named: Named) -> Target:
    actions = [action for action in _ACTIONS if action in entry]
    if len(actions) != 1:
        entry.fail("a target takes exactly one of 'replace', 'wrap' and 'value'.")
    if actions != ["value"] and "params" not in entry:
        entry.fail("'params' is missing. List the target's parameters, self included.")
    role = entry.choice("role", ("step", "bookkeeping", "upkeep", "traced"), "step")
    return Target(
        symbol=entry.symbol("target"),
        when=_condition(entry, named),
        action=actions[0],
        code=entry.symbol(actions[0]),
        params=entry.words("params") if "params" in entry else None,
        role="bookkeeping" if role == "upkeep" else role,
        optional=entry.flag("optional"),
    )


def _condition(entry: Fields, named: Named) -> Condition:
    condition = Condition(
        vllm=entry.versions("vllm"),
        vllm_ascend=entry.versions("vllm_ascend"),
        device=frozenset(entry.words("device", [*PROFILES, UNKNOWN_ASCEND.name])),
        needs=frozenset(entry.words("needs", CAPABILITIES)),
        without=frozenset(entry.words("without", CAPABILITIES)),
    )
    for name in entry.words("when", named):
        other = named[name].when
        if condition.device and other.device and not condition.device & other.device:
            entry.fail(f"no device meets both this condition and {name!r}. Remove one.", "when")
        condition &= other
    return condition
