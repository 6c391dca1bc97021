"""The environment variables, parsed."""

import math
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from ascend_patches.core.profiles import PROFILES, UNKNOWN_ASCEND, Profile, profile_of_chip
from ascend_patches.core.registry.fields import BOOLEANS
from ascend_patches.core.registry.records import Patch
from ascend_patches.errors import PatchError, suggest

_PREFIX = re.compile("ASCEND_PATCH(ES?|S)?", re.IGNORECASE)
# Kubernetes sets these in every pod, for each Service whose name starts as ours does.
_OF_A_SERVICE = re.compile(r".*_(SERVICE_(HOST|PORT.*)|PORT(_\d+_(TCP|UDP|SCTP).*)?)")
_AUDIT_SHARE = 0.001
_GENERAL = (
    "ASCEND_PATCHES",
    "ASCEND_PATCHES_STRICT",
    "ASCEND_PATCHES_ONLY",
    "ASCEND_PATCHES_AUDIT",
    "ASCEND_PATCHES_DEVICE",
    "ASCEND_PATCHES_VLLM",
    "ASCEND_PATCHES_VLLM_ASCEND",
    "ASCEND_PATCHES_REGISTRY",
    "ASCEND_PATCHES_TUNING",
    "ASCEND_PATCHES_LIVE_DIR",
    "ASCEND_PATCHES_TESTBED",  # read by the testbed
)


@dataclass(frozen=True)
class Settings:
    enabled: bool = True
    strict: bool = False
    device: Profile | None = None
    switched_off: frozenset[str] = frozenset()
    forced: frozenset[str] = frozenset()
    not_allowed: frozenset[str] = frozenset()
    audit_share: float = _AUDIT_SHARE
    unknown: tuple[str, ...] = ()


def is_enabled(environ: Mapping[str, str]) -> bool:
    return _boolean(environ, "ASCEND_PATCHES", default=True)


def path(environ: Mapping[str, str], name: str, default: str) -> Path:
    """No shell has expanded the `~` of a manifest or an env file."""
    return _path(environ.get(name, "").strip() or default)


def site_registries(environ: Mapping[str, str]) -> list[Path]:
    names = map(str.strip, environ.get("ASCEND_PATCHES_REGISTRY", "").split(os.pathsep))
    # A script that appends to the variable may well run twice.
    return list(dict.fromkeys(_path(name) for name in names if name))


def parse(
    environ: Mapping[str, str], patches: Collection[Patch], services: Iterable[Patch] = ()
) -> Settings:
    ids = {patch.toggle: patch.id for patch in (*patches, *services)}
    known = [*ids, *_GENERAL]
    unknown = [
        name
        for name in sorted(environ)
        if _PREFIX.match(name) and name not in known and not _OF_A_SERVICE.fullmatch(name)
    ]
    for name in sorted(environ):
        # It may be an off switch, so the start must not go on without it.
        if meant := _near_miss(name, known) if name in unknown else _near_prefix(name, known):
            raise PatchError(f"{name} is not a setting of ascend_patches. Did you mean {meant}?")
    forced = {name for name in ids if _value(environ, name) == "force"}
    off = {name for name in ids.keys() - forced if not _boolean(environ, name, True, "force")}
    device = _value(environ, "ASCEND_PATCHES_DEVICE")
    return Settings(
        enabled=is_enabled(environ),
        strict=_boolean(environ, "ASCEND_PATCHES_STRICT", default=False),
        device=profile_named(device, "ASCEND_PATCHES_DEVICE") if device else None,
        switched_off=frozenset(ids[name] for name in off),
        forced=frozenset(ids[name] for name in forced),
        not_allowed=_not_allowed(environ, [patch.id for patch in patches]),
        audit_share=_share(environ, "ASCEND_PATCHES_AUDIT"),
        unknown=tuple(unknown),
    )


def _not_allowed(environ: Mapping[str, str], ids: list[str]) -> frozenset[str]:
    listed = _value(environ, "ASCEND_PATCHES_ONLY")
    allowed = listed.replace(",", " ").split()
    for name in allowed:
        if name not in ids:
            raise PatchError(
                f"ASCEND_PATCHES_ONLY lists {name!r}, which is no patch. {suggest(name, ids)}"
            )
    return frozenset(ids).difference(allowed) if listed else frozenset()


def _share(environ: Mapping[str, str], name: str) -> float:
    value = _value(environ, name) or "on"
    if value.isalpha() and value in BOOLEANS:
        return _AUDIT_SHARE if BOOLEANS[value] else 0.0
    try:
        share = float(value)
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        raise PatchError(
            f"{name}={environ[name]} is no share from 0 to 1. For one step in 1,000, use 0.001; "
            "for none, use off."
        )
    return share


def names_set(environ: Mapping[str, str], patches: Iterable[Patch]) -> list[str]:
    return [name for name in (*_GENERAL, *(patch.toggle for patch in patches)) if name in environ]


def _near_miss(typed: str, known: Sequence[str]) -> str | None:
    """The prefix is left out, or it would make all of our names alike."""

    def words(name: str) -> list[str]:
        return re.findall("[A-Z0-9]+", _PREFIX.sub("", name, count=1).upper())

    own, by_stem = words(typed), {"".join(words(name)): name for name in reversed(known)}
    # One wrong letter of four is still a slip.
    for stem in get_close_matches("".join(own), by_stem, n=1, cutoff=0.75):
        # A first word of its own, as in SITE_MIN_TOKENS, makes it another patch's name.
        if (
            len(own) < 2
            or any(own[0] in words(name) for name in known)
            or get_close_matches(own[0], words(by_stem[stem])[:1], cutoff=0.5)
        ):
            return by_stem[stem]
    return None


def _near_prefix(typed: str, known: Sequence[str]) -> str | None:
    """A slip in the prefix itself. ASCEND_PATHS and USE_ASCEND_PATCHES are other people's."""
    if _PREFIX.search(typed) or len(set(typed.upper()[:6]) & set("ASCEND")) < 5:
        return None
    return next(iter(get_close_matches(typed.upper(), known, n=1, cutoff=0.925)), None)


def profile_named(name: str, origin: str) -> Profile:
    """Take a profile's name, or a chip's as the driver or npu-smi gives it."""
    for profile in (PROFILES.get(name.lower()), *map(profile_of_chip, (name, f"Ascend{name}"))):
        if profile and profile is not UNKNOWN_ASCEND:
            return profile
    raise PatchError(f"{origin}={name} is not a device profile. {suggest(name, PROFILES)}")


def _path(name: str) -> Path:
    # Path.expanduser raises for a user with no home, as in many containers.
    return Path(os.path.expanduser(name))


def _value(environ: Mapping[str, str], name: str) -> str:
    return environ.get(name, "").strip().lower()


def _boolean(environ: Mapping[str, str], name: str, default: bool, *others: str) -> bool:
    value = _value(environ, name)
    if value and value not in BOOLEANS:
        hint = suggest(value, ["0", "1", "false", "true", "off", "on", *others])
        raise PatchError(f"{name}={environ[name]} is not a valid value. {hint}")
    return BOOLEANS.get(value, default)
