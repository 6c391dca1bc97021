"""The committed hashes agree with the registry, on every Python."""

import ast
import functools
import itertools

import pytest

from ascend_patches.core.facts import Facts, release_of
from ascend_patches.core.gates import decide, relied_on
from ascend_patches.core.profiles import PROFILES
from ascend_patches.core.registry import loader
from ascend_patches.core.settings import Settings
from ascend_patches.drift import baseline
from ascend_patches.drift.structure import digests, flatten

PINS = baseline.load()
PATCHES = (*loader.load(), *loader.services())
CURE = "run scripts/pin_releases.py"
# What ast.dump and ast.unparse write differently from one Python to the next.
SAMPLE = r"""
@cache
async def f(a, /, *b, c: int = 1e400, **d) -> "T":
    for x, y in a:
        print(f"{x!r:>{c}} {y:.2f}{d['k']=}\n{{}}" "é" f"", u"u", b"\0", lambda: (yield))
    else:
        z = a[(*b,)] if False else a[1:, ...]
    try:
        class C(B): pass
    except E as e:
        match e:
            case [1, *_] | {"k": None}: raise
    finally:
        del z
"""


def named_in(package):
    named = (relied_on(patch, targets) for patch in PATCHES for targets in (patch.targets, ()))
    return {symbol for symbols in named for symbol in symbols if symbol.package == package}


@pytest.mark.parametrize("package", PINS)
def test_every_release_pins_every_symbol_and_some_release_has_each(package):
    pins, named = PINS[package].values(), named_in(package)
    assert all(pin.keys() == named for pin in pins), CURE
    assert named == {symbol for pin in pins for symbol in pin if pin[symbol]}


@functools.cache
def bound(version):
    """On each chip, with vllm-ascend and without: the targets of each patch."""
    return [
        decide(patch, Facts(version, profile, plugin), Settings()).targets
        for profile in PROFILES.values()
        for plugin in (version, None)
        for patch in PATCHES
    ]


def test_every_target_that_is_bound_on_a_pinned_release_is_there():
    lacking = {
        (str(target.symbol), str(release))
        for package, pins in PINS.items()
        for release, pin in pins.items()
        for targets in bound(release_of(str(release)))
        for target in targets
        if target.symbol.package == package and not pin.get(target.symbol)
    }
    assert not lacking, CURE


@pytest.mark.parametrize("package", PINS)
def test_releases_that_the_pins_cannot_tell_apart_get_the_same_patches(package):
    """Code may ask for a named condition too, so they must be of one minor release as well."""
    pairs = itertools.combinations(PINS[package].items(), 2)
    twins = [
        (release_of(str(one)), release_of(str(other)))
        for (one, pin), (other, its_pin) in pairs
        if pin == its_pin
    ]
    assert twins
    for one, other in twins:
        assert (one.minor, bound(one)) == (other.minor, bound(other)), "add a watch that differs"


def test_hashes_are_the_same_on_every_python():
    assert " ".join(digests(flatten(ast.parse(SAMPLE).body))) == (
        "f0cc26 5e7bdf 6af56f b53423 97882c a74542 "
        "4b3e24 59d12a ebb231 f2fed7 fc55a6 cb6399 03e32d 6a9004"
    )
