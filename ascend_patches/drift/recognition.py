"""Knows a build by its code. A start and `drift` both ask here, so they agree.

The answer follows from the source and the pins alone. Nothing is cached on disk, so all ranks with
the same build reach the same one.
"""

import importlib.util
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from ascend_patches.core.facts import TITLES, Build, Facts, release_of
from ascend_patches.core.gates import relied_on, targets_of
from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Patch, Symbol
from ascend_patches.drift import baseline
from ascend_patches.drift.baseline import Pin
from ascend_patches.drift.package import Package
from ascend_patches.drift.references import nearest_pins, statements_of, still_holds
from ascend_patches.drift.structure import digests
from ascend_patches.errors import PatchError


def recognise_installed(build: Build) -> Build:
    code = installed(build.package)
    return recognise(build, code, baseline.load()[build.package]) if code else build


def recognise(build: Build, package: Package, pins: Mapping[Version, Pin]) -> Build:
    """Take a build for the release that its code is most like, and say what differs."""
    here = _read(package, {symbol for pin in pins.values() for symbol in pin})
    order = nearest_pins(build, pins)
    # Of releases that the pins cannot tell apart, the one nearest to the label wins.
    pin = min(order, key=lambda release: _differences(here, pins[release]))
    # The label knows more than the pins do of a release's last number, and of a later release.
    label_fits = pin.release[:2] == build.release.release[:2] or build.release > pin == max(pins)
    if build.stated_by or not _is_related(here, pins[pin]):
        pin = order[0]
    elif not label_fits:
        build = replace(build, release=release_of(str(pin)))
    changed = (s for s, before in pins[pin].items() if not still_holds(s, before, here[s]))
    return replace(build, pin=pin, changed=frozenset(changed))


def is_as_pinned(patch: Patch, facts: Facts) -> bool:
    """Whether all the installed code that a built-in patch relies on is its pinned release's."""
    targets = targets_of(patch, facts)
    # Nothing of Triton, or of a site's patch, is pinned.
    if patch.source != loader.BUILT_IN or any(t.symbol.package not in TITLES for t in targets):
        return False
    for name, pins in baseline.load().items():
        symbols = [symbol for symbol in relied_on(patch, targets) if symbol.package == name]
        if symbols and (build := facts.build(name)):
            pin, code = pins[build.pin or nearest_pins(build, pins)[0]], installed(name)
            here = _read(code, symbols) if code else {}
            if not all(s in here and still_holds(s, pin.get(s, ()), here[s]) for s in symbols):
                return False
    return True


def installed(name: str) -> Package | None:
    spec = importlib.util.find_spec(name)
    return Package(name, None, Path(spec.origin).parents[1]) if spec and spec.origin else None


def _read(package: Package, symbols: Iterable[Symbol]) -> Pin:
    """Code that cannot be read counts as gone, so it holds back only the patches that need it."""
    here: Pin = dict.fromkeys(symbols, ())
    for symbol in here:
        with suppress(PatchError):
            here[symbol] = statements_of(package, symbol)
    return here


def _differences(here: Pin, pin: Pin) -> int:
    return sum(digests(here[symbol]) != digests(before) for symbol, before in pin.items())


def _is_related(here: Pin, pin: Pin) -> bool:
    """Even the nearest release may be no match: then the label is all that we have."""
    kept = [still_holds(symbol, before, here[symbol]) for symbol, before in pin.items() if before]
    return 2 * sum(kept) >= len(kept)
