"""Has contenders prepare their cells side by side, and then times them one at a time."""

import statistics
import sys
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch

from ascend_patches.errors import summarise
from benchmarks import step_timing
from benchmarks.contenders import RELEASES, Contender
from benchmarks.step_timing import Cell, Samples
from benchmarks.targets import Result

_TURNS = 2  # since a host's speed drifts
_told: set[str] = set()


def race(
    name: str, cells: Sequence[Cell], among: Sequence[str], device: torch.device, steps: int
) -> Iterator[Result]:
    """All of `cells` are on the device at once. One that fails has an `error` for its figures."""
    errors: dict[tuple[str, Cell], str] = {}
    turns, steps = (_TURNS, steps // _TURNS) if device.type == "cuda" else (1, 2)

    def ask(who: str, cell: Cell, steps: int = 0) -> tuple[dict[str, int], Samples]:
        contender = Contender(who, RELEASES[cell.runner], device.type)
        if (who, cell) not in errors:
            try:
                # Prepares again only if another cell has cost the contender its process.
                counts = contender.ask(step_timing.prepare, who, cell, device)
                return counts, contender.ask(step_timing.turn, cell, steps) if steps else {}
            except Exception as error:
                errors[who, cell] = _tell(who, cell, error)
        return {}, {}

    def prepare(who: str, runner: str) -> None:
        for cell in cells:
            if cell.runner == runner:
                ask(who, cell)

    with ThreadPoolExecutor(len(among) * len(RELEASES)) as threads:
        for done in [threads.submit(prepare, who, r) for who in among for r in RELEASES]:
            done.result()
    for cell in cells:
        taken = [{who: ask(who, cell, steps) for who in among} for _ in range(turns)]
        result = {"benchmark": name, **cell._asdict()}
        for who in among:
            if error := errors.get((who, cell)):
                result[who] = {"error": error}
            else:
                result[who] = taken[0][who][0] | _figures([turn[who][1] for turn in taken])
            with suppress(Exception):  # the next cell will tell
                Contender(who, RELEASES[cell.runner], device.type).ask(step_timing.forget, cell)
        yield result


def _figures(turns: list[Samples]) -> dict[str, float]:
    """A time is the mean of all steps, since a server pays for each."""
    steps = {name: [figure for turn in turns for figure in turn[name]] for name in turns[0]}
    figures = {"device": 0.0, "peak_mib": 0.0} | {k: statistics.fmean(v) for k, v in steps.items()}
    figures |= {"peak_mib": max(steps.get("peak_mib", [0])), "compiles": sum(steps["compiles"])}
    figures["slowest"] = max(steps.get("host") or steps["token"])
    return {name: round(figure, 1) for name, figure in figures.items()}


def _tell(who: str, cell: Cell, error: Exception) -> str:
    """Each traceback is shown once."""
    summary = summarise(error)
    if summary not in _told:
        _told.add(summary)
        trace = "".join(traceback.format_exception(error.__cause__ or error))
        print(f"{who} fails in {cell}:\n{trace[-1500:]}", file=sys.stderr, flush=True)
    return summary
