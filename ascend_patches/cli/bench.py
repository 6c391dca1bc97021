"""`ascend-patches bench`."""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

import ascend_patches
from ascend_patches.cli.output import Report, table
from ascend_patches.cli.selection import Selection, select
from ascend_patches.core import runtime
from ascend_patches.errors import PatchError, summarise
from ascend_patches.patching import process, tuning

if TYPE_CHECKING:
    from torch import device as Device

    from ascend_patches.harness.checks import Check, Workload
    from ascend_patches.harness.traffic import Mix

SUMMARY = "Time each patch beside the original on this device."
_STEPS = 50
# A workload's name, and its microseconds or what went wrong.
_Outcome = tuple[str | None, float | str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", metavar="ID", help="default: all that apply")
    parser.add_argument(
        "--save",
        nargs="?",
        const="",
        metavar="FILE",
        help="keep the measured sparse/dense crossover for later starts",
    )


def run(args: argparse.Namespace) -> Report:
    selection = select(args.ids)
    from ascend_patches.features.penalties import crossover

    measured = crossover.measure(selection.device)
    if args.save is not None and measured is None:
        raise PatchError("only the Triton back end has a crossover, so there is nothing to save.")
    patched = _time_all(selection, "patched")
    ascend_patches.revert()
    original = _time_all(selection, "original")
    results = [_compare(key[0], original[key], patched[key]) for key in patched]
    data: dict[str, Any] = {"environment": selection.environment, "results": results}
    header = ("PATCH", "WORKLOAD", "ORIGINAL us", "PATCHED us", "SPEED-UP", "DETAIL")
    lines = [selection.caption, "", table(header, [list(row.values()) for row in results])]
    data["crossover"] = None
    if measured:
        data["crossover"] = {**vars(measured), "saved": None}
        lines += [
            "",
            f"The dense sweep wins once a request has seen {measured.sparse_share:.2%} of the "
            f"vocabulary (in use: {runtime.profile.tiling.sparse_share:.2%}).",
        ]
        if args.save is not None:
            path = Path(args.save).expanduser() if args.save else tuning.path_of(os.environ)
            tuning.save(path, tuning.chip_of(selection.facts), measured.sparse_share)
            data["crossover"]["saved"] = str(path)
            found = path == tuning.path_of(os.environ)
            how = (
                "Later starts use it." if found else f"Set ASCEND_PATCHES_TUNING={path} to use it."
            )
            lines.append(f"Saved to {path}. {how}")
    return Report(data, "\n".join(lines), ok=all(row["patched_us"] for row in results))


def step_patches() -> list[str]:
    """These are timed in each kind of traffic."""
    return [patch.id for patch in process.manager().patches if patch.operation == "step"]


def _time_all(selection: Selection, label: str) -> dict[tuple[str, str], _Outcome]:
    """By patch, and for the step by the kind of traffic too."""
    from ascend_patches.harness.traffic import MIXES

    timers: dict[tuple[str, str], Callable[[], _Outcome]] = {}
    for name, check in selection.checks.items():
        if name in step_patches():
            for mix in MIXES.values():
                timers[name, mix.name] = partial(_time_traffic, check, mix, selection.device)
        elif check.workload:
            timers[name, ""] = partial(_time_workload, check.workload, selection.device)
    outcomes = {}
    for (name, kind), timer in tqdm(timers.items(), label, unit="workload", leave=False):
        try:
            outcomes[name, kind] = timer()
        except Exception as error:
            # That the original fails on this chip is often the very fault.
            outcomes[name, kind] = (kind or None, f"the {label} code fails ({summarise(error)})")
    return outcomes


def _time_workload(make: "Callable[[Device], Workload]", device: "Device") -> _Outcome:
    from ascend_patches.device.timing import median_microseconds

    workload = make(device)
    return workload.name, median_microseconds(workload.step, device, workload.between)


def _time_traffic(check: "Check", mix: "Mix", device: "Device") -> _Outcome:
    """The mean of all steps, with what the patches add to a request's joining."""
    from ascend_patches.device.timing import synchronize
    from ascend_patches.harness import checks, scenarios, traffic, v1, v2
    from ascend_patches.harness.own_time import OwnTime

    requests = checks.production_requests(device)
    # Triton's interpreter would take minutes at the real sizes.
    vocab, prompt, steps = (
        (scenarios.SMALL_VOCAB, 32, 2)
        if device.type == "cpu"
        else (checks.VOCAB, traffic.PROMPT, _STEPS)
    )
    kind = v1.V1Driver if "v1" in check.when else v2.V2Driver
    logits = traffic.made_up_logits(vocab, checks.float_dtypes()[-1], device)
    server = traffic.Traffic(kind, mix, requests, logits, traffic.made_up_text(vocab), prompt)
    server.warm_up()
    own, seconds = OwnTime(), 0.0
    for _ in range(steps):
        seconds += own.seconds_in(server.join, server.next_step())
        synchronize(device)
        started = time.perf_counter()
        server.step()
        synchronize(device)
        seconds += time.perf_counter() - started
    return f"{mix.name}, {requests} requests that join and leave", seconds / steps * 1e6


def _compare(name: str, original: _Outcome, patched: _Outcome) -> dict[str, Any]:
    outcomes = (original[1], patched[1])
    before, after = (round(each, 1) if isinstance(each, float) else None for each in outcomes)
    return {
        "patch": name,
        "workload": patched[0] or original[0],
        "original_us": before,
        "patched_us": after,
        "speedup": round(before / after, 2) if before and after else None,
        "detail": "; ".join(text for text in outcomes if isinstance(text, str)),
    }
