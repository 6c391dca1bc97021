"""Chooses the release that a build counts as, and the code that it is compared with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from packaging.version import Version

from ascend_patches.core.registry.records import Symbol
from ascend_patches.drift.baseline import Pin
from ascend_patches.drift.definitions import find
from ascend_patches.drift.package import TITLES, Package
from ascend_patches.drift.shapes import Read, shape_of
from ascend_patches.drift.structure import Statement, digests


@dataclass(frozen=True)
class Reference:
    label: str
    # Empty if the symbol is absent there.
    statements: tuple[Statement, ...]
    # Where it is defined, which may be a module that the named one imports it from.
    home: Symbol


def in_source(package: Package, symbol: Symbol, label: str) -> Reference:
    if isinstance(symbol, Read):
        shape = shape_of(package, symbol)
        return Reference(label, shape.facts if shape else (), symbol)
    found = find(package, symbol)
    return (
        Reference(label, found.statements, found.symbol) if found else Reference(label, (), symbol)
    )


def statements_of(package: Package, symbol: Symbol) -> tuple[Statement, ...]:
    return in_source(package, symbol, "").statements


def nearest_first(package: Package, version: Version, pins: Mapping[Version, Pin]) -> list[Version]:
    """The release itself, its other candidates and posts, then older ones, then newer ones."""
    public = Version(version.public)
    order = sorted((pin for pin in pins if pin <= public), reverse=True)
    order += sorted(pin for pin in pins if pin > public)
    if version.is_devrelease:
        # 0.26.1.dev5 lies between two releases, and its code may be that of either.
        sides = order[:1] + [pin for pin in order if _same_base(pin, version)][:1]
        first = best_match(package, {side: pins[side] for side in sides})
        return sorted(order, key=lambda pin: pin != first)
    return sorted(order, key=lambda pin: not _same_base(pin, version))


def best_match(package: Package, pins: Mapping[Version, Pin]) -> Version:
    symbols = {symbol for pin in pins.values() for symbol in pin}
    here = {symbol: digests(statements_of(package, symbol)) for symbol in symbols}

    def agreement(release: Version) -> tuple[int, Version]:
        same = [here[symbol] == digests(pinned) for symbol, pinned in pins[release].items()]
        return same.count(True) - same.count(False), release

    return max(pins, key=agreement)


def pinned(
    symbol: Symbol, order: Sequence[Version], pins: Mapping[Version, Pin]
) -> Reference | None:
    for release in order:
        if symbol in pins[release]:
            return Reference(
                f"pinned {TITLES[symbol.package]} {release}", pins[release][symbol], symbol
            )
    return None


def _same_base(one: Version, other: Version) -> bool:
    return Version(one.base_version) == Version(other.base_version)
