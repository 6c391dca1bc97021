"""The code that a build is compared with."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from packaging.version import Version

from ascend_patches.core.facts import Build, Read, release_of
from ascend_patches.core.registry.records import Symbol
from ascend_patches.drift.definitions import find
from ascend_patches.drift.package import Package
from ascend_patches.drift.shapes import shape_of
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


def still_holds(symbol: Symbol, before: Sequence[Statement], after: Sequence[Statement]) -> bool:
    """Of a name that is only read, every fact that held must still hold. More may."""
    old, new = digests(before), digests(after)
    return set(old) <= set(new) if isinstance(symbol, Read) else old == new


def nearest_pins(build: Build, pins: Collection[Version]) -> list[Version]:
    """Its label, its release's other candidates and posts, then older ones, then newer ones."""

    def distance(pin: Version) -> tuple[bool, bool]:
        is_other = release_of(str(pin)) != build.release
        return is_other, is_other or str(pin) != build.label.partition("+")[0]

    older = sorted((pin for pin in pins if release_of(str(pin)) <= build.release), reverse=True)
    return sorted([*older, *sorted(set(pins).difference(older))], key=distance)
