"""`ascend-patches status`."""

import argparse
from dataclasses import asdict

from ascend_patches.cli import machine
from ascend_patches.cli.report import Report, table
from ascend_patches.core import live, process
from ascend_patches.errors import PatchError

SUMMARY = "Show each patch's state, and why."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--live", action="store_true", help="show this host's running workers")
    machine.add_arguments(parser)


def run(args: argparse.Namespace) -> Report:
    if args.live:
        if machine.is_for_another_machine(args):
            raise PatchError("--live shows this host, so it takes no other machine's versions.")
        return _live()
    facts, records = machine.states(args)
    described = machine.describe(facts)
    warnings = process.manager().notices.warnings
    rows = [(r.id, r.state, r.backend, r.reason) for r in records]
    states = table(("PATCH", "STATE", "BACK END", "REASON"), rows)
    return Report(
        {"patches": list(map(asdict, records)), "machine": described, "warnings": warnings},
        f"{machine.headline(described)}\n\n{states}".lstrip(),
        ok=all(record.state != "failed" for record in records),
    )


def _live() -> Report:
    found = live.workers()
    sections = [
        f"worker {worker['pid']}, "
        + ("" if worker["rank"] is None else f"rank {worker['rank']}, ")
        + f"of server process {worker['parent']}\n"
        + table(
            ("PATCH", "STATE", "BACK END", "CALLS", "REASON"),
            [
                (p["id"], p["state"], p["backend"], p["calls"], p["reason"])
                for p in worker["patches"]
            ],
        )
        for worker in found
    ]
    nobody = (
        "No patched worker runs on this host. If a server does, check its VLLM_PLUGINS, and that "
        "ASCEND_PATCHES_LIVE_DIR (default: /tmp) is the same folder for it as here."
    )
    ok = all(patch["state"] != "failed" for worker in found for patch in worker["patches"])
    return Report({"workers": found}, "\n\n".join(sections) or nobody, ok)
