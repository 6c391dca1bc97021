"""`ascend-patches status`."""

import argparse
import os
from dataclasses import asdict, replace

from ascend_patches.cli import machine, status_live, status_rows
from ascend_patches.cli.output import Report, table
from ascend_patches.core.facts import Facts
from ascend_patches.core.registry.records import EFFECTS
from ascend_patches.errors import PatchError
from ascend_patches.patching import live, process
from ascend_patches.patching.notices import PatchStatus
from ascend_patches.self_check.store import Store

SUMMARY = "Show what each patch does on this machine, and its state."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--live", action="store_true", help="show this host's running workers")
    parser.add_argument(
        "--all-users", action="store_true", help="with --live, show other users' workers too"
    )
    parser.add_argument("--all", action="store_true", help="also say why each patch is skipped")
    machine.add_arguments(parser)


def run(args: argparse.Namespace) -> Report:
    if args.live:
        if machine.is_for_another_machine(args):
            raise PatchError("--live shows this host, so it takes no other machine's versions.")
        return status_live.run(args.all, args.all_users)
    if args.all_users:
        raise PatchError("--all-users is for running servers. Add --live.")
    facts, records = machine.states(args)
    if not machine.is_for_another_machine(args):
        records = _with_last_verdicts(facts, records)
    patches = {patch.id: patch for patch in process.manager().patches}
    rows = [
        {
            **asdict(r),
            "effect": patches[r.id].effect or None,
            "summary": patches[r.id].summary or None,
            **live.relevance_of(patches[r.id], facts),
        }
        for r in records
    ]
    shown = sorted(status_rows.shown(rows, args.all), key=_by_importance)
    cells = [
        (r["id"], r["state"], r["backend"], EFFECTS.get(r["effect"]), r["summary"]) for r in shown
    ]
    described = machine.describe(facts)
    sections = (
        machine.headline(described),
        table(("PATCH", "STATE", "BACK END", "EFFECT", "WHAT YOU GAIN"), cells) if cells else "",
        *status_rows.notes(rows, args.all),
    )
    return Report(
        {"patches": rows, "machine": described, "warnings": process.manager().notices.warnings},
        "\n\n".join(filter(None, sections)),
        ok=not any(map(status_rows.needs_attention, rows)),
    )


def _with_last_verdicts(facts: Facts, records: list[PatchStatus]) -> list[PatchStatus]:
    verdicts = Store(facts, os.environ).last_verdicts() if facts.profile else {}
    return [replace(r, verdict=verdicts.get(r.id)) if r.state == "applied" else r for r in records]


def _by_importance(row: status_rows.Row) -> tuple[bool, int]:
    return row["state"] not in ("applied", "pending"), [*EFFECTS, None].index(row["effect"])
