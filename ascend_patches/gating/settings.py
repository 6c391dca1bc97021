"""The environment variables, parsed."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ascend_patches.errors import PatchError, suggest
from ascend_patches.profiles import PROFILES, Profile
from ascend_patches.registry.fields import BOOLEANS
from ascend_patches.registry.records import Patch

PREFIX = "ASCEND_PATCH"
_GENERAL = (
    "ASCEND_PATCHES",
    "ASCEND_PATCHES_STRICT",
    "ASCEND_PATCHES_DEVICE",
    "ASCEND_PATCHES_REGISTRY",
    "ASCEND_PATCHES_TUNING",
    "ASCEND_PATCHES_LIVE_DIR",
    "ASCEND_PATCHES_TESTBED",  # read by the CPU testbed
)


@dataclass(frozen=True)
class Settings:
    enabled: bool = True
    strict: bool = False
    device: Profile | None = None
    switched_off: frozenset[str] = field(default_factory=frozenset)
    forced: frozenset[str] = field(default_factory=frozenset)


def is_enabled(environ: Mapping[str, str]) -> bool:
    return _boolean(environ, "ASCEND_PATCHES", default=True)


def site_registries(environ: Mapping[str, str]) -> list[Path]:
    names = map(str.strip, environ.get("ASCEND_PATCHES_REGISTRY", "").split(os.pathsep))
    # A script that appends to the variable may well run twice.
    return list(dict.fromkeys(Path(os.path.expanduser(name)) for name in names if name))


def parse(environ: Mapping[str, str], patches: Iterable[Patch]) -> Settings:
    ids = {patch.toggle: patch.id for patch in patches}
    for name in environ:
        if name.upper().startswith(PREFIX) and name not in ids and name not in _GENERAL:
            hint = suggest(name, [*ids, *_GENERAL])
            raise PatchError(f"{name} is not a setting of ascend_patches. {hint}")
    forced = {name for name in ids if _value(environ, name) == "force"}
    off = {name for name in ids.keys() - forced if not _boolean(environ, name, True, "force")}
    device = _value(environ, "ASCEND_PATCHES_DEVICE")
    return Settings(
        enabled=is_enabled(environ),
        strict=_boolean(environ, "ASCEND_PATCHES_STRICT", default=False),
        device=profile_named(device, "ASCEND_PATCHES_DEVICE") if device else None,
        switched_off=frozenset(ids[name] for name in off),
        forced=frozenset(ids[name] for name in forced),
    )


def profile_named(name: str, origin: str) -> Profile:
    if name.lower() not in PROFILES:
        raise PatchError(f"{origin}={name} is not a device profile. {suggest(name, PROFILES)}")
    return PROFILES[name.lower()]


def _value(environ: Mapping[str, str], name: str) -> str:
    return environ.get(name, "").strip().lower()


def _boolean(environ: Mapping[str, str], name: str, default: bool, *others: str) -> bool:
    value = _value(environ, name)
    if value and value not in BOOLEANS:
        hint = suggest(value, ["0", "1", "false", "true", "off", "on", *others])
        raise PatchError(f"{name}={environ[name]} is not a valid value. {hint}")
    return BOOLEANS.get(value, default)
