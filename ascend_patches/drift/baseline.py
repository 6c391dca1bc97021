"""The committed hashes of each pinned release. They hold none of upstream's text."""

import json
from functools import cache
from pathlib import Path

from packaging.version import Version

from ascend_patches.core.facts import Read
from ascend_patches.core.registry.records import Symbol
from ascend_patches.drift.structure import Statement, digests

FILE = Path(__file__).parent.parent / "drift_baseline.json"
# Every symbol of the registry. One with no statements is one that the release lacks.
Pin = dict[Symbol, tuple[Statement, ...]]
Baseline = dict[str, dict[Version, Pin]]
_SECTIONS = {"symbols": Symbol, "uses": Read}


def load(path: Path = FILE) -> Baseline:
    stored = json.loads(path.read_bytes())
    baseline: Baseline = {
        package: {Version(release): {} for release in releases.split()}
        for package, releases in stored["releases"].items()
    }
    version = cache(Version)
    for section, kind in _SECTIONS.items():
        for name, forms in stored.get(section, {}).items():
            symbol = kind(*name.split(":"))
            for releases, hashes in forms.items():
                statements = tuple(map(Statement, hashes.split()))
                for release in releases.split():
                    baseline[symbol.package][version(release)][symbol] = statements
    return baseline


def save(baseline: Baseline, path: Path = FILE) -> None:
    """Write one line for each form that a symbol has had, keyed by the releases that had it."""
    forms: dict[Symbol, dict[str, list[str]]] = {}
    for pins in baseline.values():
        for release in sorted(pins):
            for symbol, statements in pins[release].items():
                hashes = " ".join(digests(statements))
                forms.setdefault(symbol, {}).setdefault(hashes, []).append(str(release))
    stored: dict[str, object] = {
        "generated_by": "scripts/pin_releases.py",
        "releases": {name: " ".join(map(str, sorted(baseline[name]))) for name in sorted(baseline)},
    }
    for section, kind in _SECTIONS.items():
        stored[section] = {
            str(symbol): {" ".join(releases): hashes for hashes, releases in forms[symbol].items()}
            for symbol in sorted(forms, key=str)
            if type(symbol) is kind
        }
    path.write_text(json.dumps(stored, indent=1) + "\n")
