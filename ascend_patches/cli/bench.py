"""`ascend-patches bench`."""

import argparse
import os
from pathlib import Path
from typing import Any

from tqdm import tqdm

import ascend_patches
from ascend_patches.cli.output import Report, table
from ascend_patches.cli.selection import Selection, select
from ascend_patches.core import runtime
from ascend_patches.errors import PatchError, summarise
from ascend_patches.patching import tuning

SUMMARY = "Time each patch beside the original on this device."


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
    results = [_compare(name, original[name], patched[name]) for name in patched]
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


def _time_all(selection: Selection, label: str) -> dict[str, tuple[str | None, float | str]]:
    """Give each patch its workload's name, and a time or what went wrong."""
    from ascend_patches.device.timing import median_microseconds

    times: dict[str, tuple[str | None, float | str]] = {}
    for name, check in tqdm(selection.checks.items(), label, unit="patch", leave=False):
        if check.workload:
            try:
                workload = check.workload(selection.device)
                time = median_microseconds(workload.step, selection.device, workload.between)
                times[name] = (workload.name, time)
            except Exception as error:
                # That the original fails on this chip is often the very fault.
                times[name] = (None, f"the {label} code fails ({summarise(error)})")
    return times


def _compare(
    name: str, original: tuple[str | None, float | str], patched: tuple[str | None, float | str]
) -> dict[str, Any]:
    outcomes = (original[1], patched[1])
    before, after = (round(time, 1) if isinstance(time, float) else None for time in outcomes)
    return {
        "patch": name,
        "workload": patched[0] or original[0],
        "original_us": before,
        "patched_us": after,
        "speedup": round(before / after, 2) if before and after else None,
        "detail": "; ".join(text for text in outcomes if isinstance(text, str)),
    }
