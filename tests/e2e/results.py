"""The suite's results: a file for each release, chip and runner, without and with the package."""

import json
from pathlib import Path
from typing import NamedTuple

STORED = Path(__file__).with_name("results")
WORST_FIRST = ("crash", "wrong", "right", "refused")


class Run(NamedTuple):
    release: str
    chip: str
    runner: str
    patched: bool

    def path(self, folder):
        kind = "with" if self.patched else "without"
        return folder / f"{self.release}-{self.chip}-{self.runner}-{kind}.json"


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""

    @property
    def is_fault(self):
        return self.verdict in ("crash", "wrong")


def worst(verdicts):
    return min(verdicts, key=WORST_FIRST.index)


def store(folder, run, records, keep_others=False):
    """As row -> verdict -> engines. `keep_others` keeps what is stored for the other engines."""
    verdicts = {}
    if keep_others:
        ran = {engine for engine, *_ in records}
        for row, cell in load(folder, run).items():
            kept = {
                each: [verdict] for verdict in cell for each in cell[verdict] if each not in ran
            }
            verdicts[row] = kept
    for engine, row, _, outcome in records:
        verdicts.setdefault(row, {}).setdefault(engine, []).append(outcome.verdict)
    lines = []
    for row, by_engine in verdicts.items():
        cell = {}
        for engine in sorted(by_engine):
            cell.setdefault(worst(by_engine[engine]), []).append(engine)
        lines.append(f"  {json.dumps(row)}: {json.dumps(cell, sort_keys=True)}")
    folder.mkdir(exist_ok=True)
    run.path(folder).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def load(folder, run):
    """Empty if that run has not been made."""
    path = run.path(folder)
    return json.loads(path.read_text()) if path.exists() else {}
