"""`ascend-patches status --live`."""

from typing import Any

from ascend_patches.cli import status_rows
from ascend_patches.cli.output import Report, table
from ascend_patches.patching import live

_NOBODY = (
    "No patched worker runs on this host. If a server does, check its VLLM_PLUGINS, and that "
    "ASCEND_PATCHES_LIVE_DIR (default: /tmp) is the same folder for it as here. If another user "
    "runs it, add --all-users."
)


def run(show_all: bool, all_users: bool) -> Report:
    reports, problems = live.reports(all_users)
    workers = [report for report in reports if report["is_worker"]]
    others = [report for report in reports if not report["is_worker"]]
    sections = [section for report in workers + others for section in _sections(report, show_all)]
    rows = [row for report in reports for row in report["patches"]]
    ok = bool(workers) and not problems and not any(map(status_rows.needs_attention, rows))
    text = "\n\n".join(filter(None, ["\n".join(problems), "" if workers else _NOBODY, *sections]))
    return Report({"workers": workers, "others": others, "problems": problems}, text, ok)


def _sections(report: dict[str, Any], show_all: bool) -> list[str]:
    rows = report["patches"]
    if report["is_worker"]:
        rank = "" if report["rank"] is None else f"rank {report['rank']}, "
        title = f"worker {report['pid']}, {rank}of server process {report['parent']}"
    else:
        title = f"process {report['pid']}, an API server or an engine"
        # The workers' patches never load in it.
        rows = [
            row
            for row in rows
            if show_all or row["state"] == "applied" or status_rows.needs_attention(row)
        ]
    shown = status_rows.shown(rows, show_all)
    cells = [(p["id"], p["state"], p["backend"], p["calls"], p["errors"]) for p in shown]
    header = ("PATCH", "STATE", "BACK END", "CALLS", "ERRORS")
    steps = "\n".join(_steps_of(row) for row in rows if row["handed_back"])
    return [f"{title}\n{table(header, cells)}", steps, *status_rows.notes(rows, show_all)]


def _steps_of(row: status_rows.Row) -> str:
    reasons = ", ".join(f"{reason}: {steps}" for reason, steps in row["handed_back"].items())
    left = sum(row["handed_back"].values())
    return f"{row['id']} served {row['calls']} steps, and left {left} to vLLM ({reasons})."
