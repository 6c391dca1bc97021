"""Supports new releases, and pins them in ascend_patches/drift_baseline.json.

Each SOURCE is checked for drift. If there is none, the registry's tested range is widened, the
release is pinned, and the tables are made again. If there is some, nothing is written.

A release that is already pinned keeps its hashes. It is downloaded again only if the registry has
gained a symbol of its package, and neither a SOURCE nor --folder holds it. Exits 1 for drift,
or if the registry is wrong about a release.
"""

import argparse
import gc
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ascend_patches.cli.drift import alarms
from ascend_patches.core.facts import TITLES, Build, release_of
from ascend_patches.core.gates import describe_range, relied_on
from ascend_patches.core.registry import loader
from ascend_patches.core.registry.document import compose
from ascend_patches.core.registry.records import Patch, Symbol
from ascend_patches.drift import baseline, sources
from ascend_patches.drift.examination import Examination, verdict_on
from ascend_patches.drift.findings import ALARMS
from ascend_patches.drift.package import Package
from ascend_patches.drift.references import statements_of
from ascend_patches.errors import PatchError

TABLES = Path(__file__).with_name("patch_list.py")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", metavar="SOURCE", help="as for drift")
    parser.add_argument(
        "--accept", action="store_true", help="go on despite drift: the patches suit the new code"
    )
    parser.add_argument(
        "--folder", type=Path, help="pin each vllm* wheel, sdist and unpacked release in it, as is"
    )
    parser.add_argument("--registry", type=Path, help="another file; the tables are left alone")
    parser.add_argument("--baseline", type=Path, default=baseline.FILE)
    args = parser.parse_args(argv)
    held = sorted(args.folder.glob("vllm*")) if args.folder else []
    if args.folder and not held:
        parser.error(f"{args.folder} holds nothing named vllm*")
    registry = args.registry or loader.BUILT_IN
    try:
        patches = [*loader.read(registry), *loader.services() * (registry == loader.BUILT_IN)]
        pins = baseline.load(args.baseline) if args.baseline.exists() else {n: {} for n in TITLES}
        with tempfile.TemporaryDirectory(prefix="ascend-patches-") as scratch:
            new = [package for source in args.sources for package in _published(source, scratch)]
            problems = _update(pins, patches, map(str, held))
            for package in new:
                problems += [] if args.accept else _drift(pins, patches, package)
                problems += _pin(pins, patches, package)
        widened = _widened(registry, new)
    except PatchError as error:
        print(f"pin_releases: {error}", file=sys.stderr)
        return 2
    print(*problems, sep="\n", end="\n" * bool(problems))
    if new and problems:
        print("Nothing was written. Fit the patches and test them, then run again with --accept.")
        return 1
    baseline.save(pins, args.baseline)
    if new:
        registry.write_bytes(widened.encode())
        if not args.registry:
            subprocess.run([sys.executable, TABLES], check=True)
    return 1 if problems else 0


def _published(source: str, scratch: str) -> Iterator[Package]:
    for package in sources.open_source(source, scratch):
        if package.version is None or package.version.local or package.version.is_devrelease:
            raise PatchError(f"{source} holds {package}. Pin only published releases.")
        yield package


def _examination(pins: baseline.Baseline, package: Package) -> Examination:
    label = str(package.version)
    return Examination(Build(package.name, label, release_of(label)), package, pins[package.name])


def _drift(pins: baseline.Baseline, patches: Sequence[Patch], package: Package) -> list[str]:
    examination = _examination(pins, package)
    return list(alarms([verdict_on(patch, [examination]) for patch in patches]))


def _update(pins: baseline.Baseline, patches: Sequence[Patch], held: Iterable[str]) -> list[str]:
    def pin(source: str) -> list[str]:
        with tempfile.TemporaryDirectory(prefix="ascend-patches-") as scratch:
            return [
                text for one in _published(source, scratch) for text in _pin(pins, patches, one)
            ]

    mistakes = [mistake for source in held for mistake in pin(source)]
    for name, releases in pins.items():
        needed = _symbols(patches, name)
        for version, pinned in list(releases.items()):
            if needed <= pinned.keys():
                releases[version] = {symbol: pinned[symbol] for symbol in needed}
            else:
                mistakes += pin(f"{name}=={version}")
    return mistakes


def _pin(pins: baseline.Baseline, patches: Sequence[Patch], package: Package) -> list[str]:
    """Pin even what no patch uses on this release: it tells the release from its neighbours."""
    assert package.version
    print(f"Pinning {package}", file=sys.stderr)
    symbols = _symbols(patches, package.name)
    pins[package.name][package.version] = {one: statements_of(package, one) for one in symbols}
    examination = _examination(pins, package)
    return [
        f"{package}, {patch.id}: {finding.symbol} is {finding.state}: {finding.detail}"
        for patch in patches
        for finding in verdict_on(patch, [examination]).findings
        if finding.state in ALARMS
    ]


def _symbols(patches: Sequence[Patch], name: str) -> set[Symbol]:
    # A target of one release may be only read on another.
    named = (relied_on(patch, targets) for patch in patches for targets in (patch.targets, ()))
    return {symbol for symbols in named for symbol in symbols if symbol.package == name}


def _widened(registry: Path, packages: Sequence[Package]) -> str:
    """Edit the text in place, so that the comments and the layout stay."""
    text = registry.read_bytes().decode()
    tested = {key.value: value for key, value in compose(registry).value}.get("tested")
    for key, node in reversed(tested.value) if tested else ():
        span = before = SpecifierSet(node.value)
        for package in packages:
            if package.name == key.value and package.version:
                span = _including(span, release_of(str(package.version)))
        if span != before:
            start, end = node.start_mark.index, node.end_mark.index
            text = f'{text[:start]}"{describe_range(span)}"{text[end:]}'
            print(f"tested.{key.value}: {node.value} becomes {describe_range(span)}")
    return text


def _including(span: SpecifierSet, release: Version) -> SpecifierSet:
    major, minor = release.major, release.minor
    wider = {">=": f">={major}.{minor}", "<": f"<{major}.{minor + 1}"}
    clauses = (str(c) if release in c else wider.get(c.operator, str(c)) for c in span)
    widened = SpecifierSet(",".join(clauses))
    if release not in widened:
        raise PatchError(f"cannot widen {span} to {release}. Write the range with >= and <.")
    return widened


if __name__ == "__main__":
    gc.disable()  # syntax trees have no cycles, and searching them takes most of the time
    sys.exit(main())
