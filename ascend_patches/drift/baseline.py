"""The committed hashes of each pinned release. They hold none of upstream's text."""

import json
from pathlib import Path

from packaging.version import Version

from ascend_patches.core.registry.records import Symbol
from ascend_patches.drift.structure import Statement, digests

FILE = Path(__file__).parent.parent / "drift_baseline.json"
# A symbol with no statements is one that the release lacks.
Pin = dict[Symbol, tuple[Statement, ...]]
Baseline = dict[str, dict[Version, Pin]]


def load(path: Path = FILE) -> Baseline:
    stored = json.loads(path.read_bytes())
    baseline: Baseline = {
        package: {Version(release): {} for release in releases.split()}
        for package, releases in stored["releases"].items()
    }
    for name, forms in stored["symbols"].items():
        symbol = Symbol(*name.split(":"))
        for releases, hashes in forms.items():
            statements = tuple(map(Statement, hashes.split()))
            for release in releases.split():
                baseline[symbol.package][Version(release)][symbol] = statements
    return baseline


def save(baseline: Baseline, path: Path = FILE) -> None:
    """Write one line for each form that a symbol has had, keyed by the releases that had it."""
    forms: dict[str, dict[str, list[str]]] = {}
    for pins in baseline.values():
        for release in sorted(pins):
            for symbol, statements in pins[release].items():
                hashes = " ".join(digests(statements))
                forms.setdefault(str(symbol), {}).setdefault(hashes, []).append(str(release))
    stored = {
        "generated_by": "scripts/pin_releases.py",
        "releases": {name: " ".join(map(str, sorted(baseline[name]))) for name in sorted(baseline)},
        "symbols": {
            name: {" ".join(releases): hashes for hashes, releases in forms[name].items()}
            for name in sorted(forms)
        },
    }
    path.write_text(json.dumps(stored, indent=1) + "\n")
