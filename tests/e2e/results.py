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


def store(folder, run, records):
    """As row -> verdict -> the engines that gave it."""
    verdicts = {}
    for engine, row, _, outcome in records:
        verdicts.setdefault(row, {}).setdefault(engine, []).append(outcome.verdict)
    lines = []
    for row, by_engine in verdicts.items():
        engines = {}
        for engine, each in by_engine.items():
            engines.setdefault(worst(each), []).append(engine)
        lines.append(f"  {json.dumps(row)}: {json.dumps(engines, sort_keys=True)}")
    folder.mkdir(exist_ok=True)
    run.path(folder).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def load(folder, run):
    return json.loads(run.path(folder).read_text())
