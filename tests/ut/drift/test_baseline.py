"""The committed hashes agree with the registry, on every Python."""

import ast

from packaging.version import Version

from ascend_patches.core.registry import loader
from ascend_patches.drift import baseline
from ascend_patches.drift.structure import digests, flatten
from ascend_patches.drift.usage import symbols_of, uses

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


def test_every_symbol_in_use_on_a_pinned_release_is_pinned():
    lacking = {
        (str(use.symbol), str(release))
        for package, releases in PINS.items()
        for release, pin in releases.items()
        for patch in PATCHES
        for use in uses(patch, package, {package: Version(release.base_version)})
        if not use.unused
        and (use.symbol not in pin or (use.kind == "target" and not pin[use.symbol]))
    }
    assert not lacking, CURE


def test_every_symbol_of_the_registry_exists_in_some_pinned_release():
    pins = [pin for releases in PINS.values() for pin in releases.values()]
    existing = {symbol for pin in pins for symbol in pin if pin[symbol]}
    named = {symbol for patch in PATCHES for symbol in symbols_of(patch) if symbol.package in PINS}
    assert named == existing, CURE


def test_hashes_are_the_same_on_every_python():
    assert " ".join(digests(flatten(ast.parse(SAMPLE).body))) == (
        "f0cc26 5e7bdf 6af56f b53423 97882c a74542 "
        "4b3e24 59d12a ebb231 f2fed7 fc55a6 cb6399 03e32d 6a9004"
    )
