"""`ascend-patches status`."""

import argparse
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from ascend_patches.cli import machine
from ascend_patches.cli.report import Report, table
from ascend_patches.core.facts import Facts, base_release
from ascend_patches.core.gates import decide, holds
from ascend_patches.core.profiles import profile_of_chip
from ascend_patches.core.registry.records import EFFECTS, Patch
from ascend_patches.core.settings import Settings
from ascend_patches.errors import PatchError
from ascend_patches.patching import live, process
from ascend_patches.patching.notices import PatchStatus
from ascend_patches.self_check.store import Store

SUMMARY = "Show what each patch does on this machine, and its state."
_NOBODY = (
    "No patched worker runs on this host. If a server does, check its VLLM_PLUGINS, and that "
    "ASCEND_PATCHES_LIVE_DIR (default: /tmp) is the same folder for it as here."
)
Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--live", action="store_true", help="show this host's running workers")
    parser.add_argument("--all", action="store_true", help="also say why each patch is skipped")
    machine.add_arguments(parser)


def run(args: argparse.Namespace) -> Report:
    if args.live:
        if machine.is_for_another_machine(args):
            raise PatchError("--live shows this host, so it takes no other machine's versions.")
        return _live(args.all)
    facts, records = machine.states(args)
    if not machine.is_for_another_machine(args):
        records = _with_last_verdicts(facts, records)
    patches = {patch.id: patch for patch in process.manager().patches}
    rows = [
        {
            **asdict(r),
            "effect": patches[r.id].effect or None,
            "summary": patches[r.id].summary or None,
            "unused": _why_unused(patches[r.id], facts),
        }
        for r in records
    ]
    judged = [{**r, "is_for_others": _is_for_others(patches[r["id"]], facts)} for r in rows]
    shown = sorted(_shown(judged, args.all), key=_by_importance)
    cells = [
        (r["id"], r["state"], r["backend"], EFFECTS.get(r["effect"]), r["summary"]) for r in shown
    ]
    described = machine.describe(facts)
    sections = (
        machine.headline(described),
        table(("PATCH", "STATE", "BACK END", "EFFECT", "WHAT YOU GAIN"), cells) if cells else "",
        *_notes(judged, args.all),
    )
    return Report(
        {"patches": rows, "machine": described, "warnings": process.manager().notices.warnings},
        "\n\n".join(filter(None, sections)),
        ok=all(
            r["state"] != "failed"
            and not r["fallback"]
            and not (r["verdict"] or "").startswith("failed")
            for r in rows
        ),
    )


def _with_last_verdicts(facts: Facts, records: list[PatchStatus]) -> list[PatchStatus]:
    verdicts = Store(facts, os.environ).last_verdicts() if facts.profile else {}
    return [replace(r, verdict=verdicts.get(r.id)) if r.state == "applied" else r for r in records]


def _why_unused(patch: Patch, facts: Facts) -> str | None:
    return next((unused.reason for unused in patch.unused if holds(unused.when, facts)), None)


def _is_for_others(patch: Patch, facts: Facts) -> bool:
    return decide(patch, facts, Settings()).state == "skipped"


def _live(show_all: bool) -> Report:
    reports = live.reports()
    workers = [report for report in reports if report.get("is_worker", True)]
    others = [report for report in reports if report not in workers]
    sections = [section for report in workers + others for section in _sections(report, show_all)]
    patches = [patch for report in reports for patch in report["patches"]]
    ok = bool(workers) and not any(p["state"] == "failed" or p.get("fallback") for p in patches)
    text = "\n\n".join(filter(None, ["" if workers else _NOBODY, *sections]))
    return Report({"workers": workers, "others": others}, text, ok)


def _sections(report: Row, show_all: bool) -> list[str]:
    rows = _judged(report)
    if report.get("is_worker", True):
        rank = "" if report["rank"] is None else f"rank {report['rank']}, "
        title = f"worker {report['pid']}, {rank}of server process {report['parent']}"
    else:
        title = f"process {report['pid']}, an API server or an engine"
        # The workers' patches never load in it.
        rows = [row for row in rows if show_all or row["state"] in ("applied", "failed")]
    shown = _shown(rows, show_all)
    cells = [(p["id"], p["state"], p["backend"], p["calls"], p.get("errors")) for p in shown]
    header = ("PATCH", "STATE", "BACK END", "CALLS", "ERRORS")
    return [f"{title}\n{table(header, cells)}", *_notes(rows, show_all)]


def _judged(worker: Row) -> list[Row]:
    """Mark the patches that would do nothing in this worker. It may run an older package."""
    versions, releases = worker.get("versions", {}), {}
    for package in ("vllm", "vllm_ascend"):
        with suppress(PatchError):  # not installed, or a source tree that calls itself "dev"
            releases[package] = base_release(
                versions.get(f"{package}_taken_for") or versions.get(package) or "", package
            )
    profile = profile_of_chip(versions.get("chip") or "")
    facts = Facts(releases.get("vllm"), profile, releases.get("vllm_ascend"))
    patches = {patch.id: patch for patch in process.manager().patches}
    rows = []
    for row in worker["patches"]:
        patch = patches.get(row["id"])
        if patch and not (row["calls"] or row.get("fallback")):
            row = {**row, "unused": _why_unused(patch, facts)}
            # These facts are a guess, so they never hide a patch that was turned off by name.
            if versions.get("chip") and facts.vllm and "ASCEND_PATCHES_ONLY" in row["reason"]:
                row["is_for_others"] = _is_for_others(patch, facts)
        rows.append(row)
    return rows


def _shown(rows: Sequence[Row], show_all: bool) -> list[Row]:
    def matters(row: Row) -> bool:
        if row["state"] == "skipped":
            return bool(row.get("verdict") or row.get("fallback"))
        if row["state"] == "disabled" and row.get("is_for_others"):
            return False  # turning it on would gain nothing
        return row["state"] == "failed" or not row.get("unused")

    return [row for row in rows if show_all or matters(row)]


def _by_importance(row: Row) -> tuple[bool, int]:
    return row["state"] not in ("applied", "pending"), [*EFFECTS, None].index(row["effect"])


def _notes(rows: Sequence[Row], show_all: bool) -> list[str]:
    """What the table leaves out: reasons, the self-check's verdicts, and the other patches."""
    shown = _shown(rows, show_all)
    reasons: dict[str, list[str]] = {}
    for row in shown:
        is_routine = row["state"] == "applied" or row["reason"].startswith("will apply")
        if row.get("fallback") or not is_routine:
            reasons.setdefault(row["reason"], []).append(row["id"])
        elif row.get("unused"):
            reasons.setdefault(f"never called: {row['unused']}", []).append(row["id"])
    verdicts = [f"  {row['id']}: {row['verdict']}" for row in rows if row.get("verdict")]
    return [
        "\n".join(f"{', '.join(ids)}: {reason}" for reason, ids in reasons.items()),
        "\n".join(["Self-check at the last start:", *verdicts]) if verdicts else "",
        _folded([row for row in rows if row not in shown]),
    ]


def _folded(rows: Sequence[Row]) -> str:
    reasons = {row["reason"] for row in rows}
    if len(rows) > 1 and len(reasons) == 1 and rows[0]["state"] in ("skipped", "disabled"):
        return f"{len(rows)} {rows[0]['state']}, because {reasons.pop()}."
    ids = ", ".join(row["id"] for row in rows)
    return ids and f"Skipped, or never called here (--all says why): {ids}."
