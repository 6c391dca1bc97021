"""Rewrites the table in docs/sampling-options.md from the conformance suite's stored results."""

import json
import re
from fnmatch import fnmatch
from pathlib import Path

import yaml

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "sampling-options.md"
RESULTS = ROOT / "tests" / "e2e" / "results"
REFUSALS = yaml.safe_load(RESULTS.with_name("refusals.yaml").read_text())

Cell = dict[str, list[str]]  # verdict -> the engine settings that gave it
Results = dict[str, Cell]

_WORST_FIRST = ("crash", "wrong", "right", "refused")
_HAS_DRAFTS = re.compile("ngram|eagle")
_NOT_FIELDS = {
    "extra_args": "Custom logits processors",
    "mixes": "Random mixes of options",
    "isolation": "A seeded request in any batch",
    "draws": "The distribution of draws",
    "odd requests": "Odd requests",
    "two ranks": "Two ranks",
}


def _verdict(cell: Cell) -> str:
    verdict = min(cell, key=_WORST_FIRST.index)
    if verdict in ("right", "refused"):
        return verdict
    engines = cell.get("crash", []) + cell.get("wrong", [])
    return f"**{verdict}**" + ("†" if all(map(_HAS_DRAFTS.search, engines)) else "")


def refusal_number(host: str, row: str, engine: str) -> int | None:
    """Its place in the list of refusals, from 1. None if the list does not allow it."""
    names = {"hosts": host, "rows": row, "engines": engine}
    for number, entry in enumerate(REFUSALS, 1):
        if all(any(fnmatch(names[key], each) for each in entry.get(key, "*")) for key in names):
            return number
    return None


def refusals_in(host: str, results: Results) -> dict[tuple[str, str], int | None]:
    """By row and engine."""
    return {
        (row, engine): refusal_number(host, row, engine)
        for row, cell in results.items()
        for engine in cell.get("refused", ())
    }


def _cell(row: str, host: str, without: Results, patched: Results) -> str:
    if row not in without and row not in patched:
        return "-"
    numbers = sorted(set(filter(None, refusals_in(host, {row: patched[row]}).values())))
    notes = [str(number) for number in numbers if "rows" in REFUSALS[number - 1]]
    after = _verdict(patched[row]).replace("refused", "**refused**")
    if notes:
        after = f"{after.replace('right', 'partly **refused**')} ({', '.join(notes)})"
    return f"{_verdict(without[row])} → {after}"


def _label(row: str) -> str:
    return _NOT_FIELDS.get(row) or ", ".join(f"`{name}`" for name in row.split(": "))


def _load(host: str, kind: str) -> Results:
    results: Results = json.loads((RESULTS / f"{host}-{kind}.json").read_text())
    return results


def table() -> str:
    hosts = sorted({path.stem.rpartition("-")[0] for path in RESULTS.glob("*.json")})
    hosts.sort(key=lambda host: "310p" in host)
    columns = [(host, _load(host, "without"), _load(host, "with")) for host in hosts]
    rows = {row for _, *both in columns for results in both for row in results}
    lines = [
        ["Option", *(host.replace("-", " ").upper() for host in hosts)],
        ["---"] * (1 + len(hosts)),
        *(
            [_label(row), *(_cell(row, *column) for column in columns)]
            for row in sorted(rows, key=lambda row: (row in _NOT_FIELDS, _label(row)))
        ),
    ]
    reasons = (f"{number}. {entry['reason']}\n" for number, entry in enumerate(REFUSALS, 1))
    return "".join([*(f"| {' | '.join(line)} |\n" for line in lines), "\n", *reasons])


def updated(page: str) -> str:
    between_marks = r"(?s)(?<=sampling_table\.py -->\n).*?(?=<!-- end -->)"
    return re.sub(between_marks, lambda _: table(), page)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
