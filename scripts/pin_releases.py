"""Pins releases in ascend_patches/drift_baseline.json, and checks the registry against them.

A release that is already pinned keeps its hashes. It is downloaded again only if no SOURCE holds it
and the registry has gained a symbol for it. Exits 1 if the registry is wrong about a release.
"""

import argparse
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from packaging.version import Version

from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Patch
from ascend_patches.drift import baseline, sources
from ascend_patches.drift.findings import ALARMS, judge
from ascend_patches.drift.package import TITLES, Package
from ascend_patches.drift.references import Reference, statements_of
from ascend_patches.drift.usage import Use, uses
from ascend_patches.errors import PatchError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", metavar="SOURCE", help="as for drift")
    parser.add_argument(
        "--folder", type=Path, help="take each vllm* wheel, sdist and unpacked release in it"
    )
    parser.add_argument("--registry", type=Path, default=loader.BUILT_IN)
    parser.add_argument("--baseline", type=Path, default=baseline.FILE)
    args = parser.parse_args(argv)
    if args.folder and not (held := sorted(args.folder.glob("vllm*"))):
        parser.error(f"{args.folder} holds nothing named vllm*")
    named = [*map(str, held), *args.sources] if args.folder else args.sources
    try:
        pins = baseline.load(args.baseline) if args.baseline.exists() else {n: {} for n in TITLES}
        mistakes = _update(pins, loader.read(args.registry), named)
    except PatchError as error:
        print(f"pin_releases: {error}", file=sys.stderr)
        return 2
    baseline.save(pins, args.baseline)
    for mistake in mistakes:
        print(mistake)
    return 1 if mistakes else 0


def _update(pins: baseline.Baseline, patches: Sequence[Patch], named: Iterable[str]) -> list[str]:
    mistakes = [mistake for source in named for mistake in _pin(pins, patches, source)]
    for name, releases in pins.items():
        for version, pin in list(releases.items()):
            needed = {use.symbol for _, use in _in_use(patches, name, version)}
            if needed <= pin.keys():
                releases[version] = {symbol: pin[symbol] for symbol in needed}
            else:
                mistakes += _pin(pins, patches, f"{name}=={version}")
    return mistakes


def _pin(pins: baseline.Baseline, patches: Sequence[Patch], source: str) -> list[str]:
    mistakes: list[str] = []
    for package in sources.open_source(source):
        if package.version is None or package.version.local or package.version.is_devrelease:
            raise PatchError(f"{source} holds {package}. Pin only published releases.")
        print(f"Pinning {package}", file=sys.stderr)
        used = list(_in_use(patches, package.name, package.version))
        pins[package.name][package.version] = {
            use.symbol: statements_of(package, use.symbol) for _, use in used
        }
        mistakes += _mistakes(package, used)
    return mistakes


def _in_use(patches: Sequence[Patch], name: str, version: Version) -> Iterator[tuple[Patch, Use]]:
    release = Version(version.base_version)
    return ((p, use) for p in patches for use in uses(p, name, release) if not use.unused)


def _mistakes(package: Package, used: Iterable[tuple[Patch, Use]]) -> Iterator[str]:
    for patch, use in used:
        pinned = Reference(str(package), statements_of(package, use.symbol), use.symbol)
        if (finding := judge(package, use, pinned)).state in ALARMS:
            yield f"{package}, {patch.id}: {use.symbol} is {finding.state}: {finding.detail}"


if __name__ == "__main__":
    sys.exit(main())
