"""`ascend-patches status`."""

import argparse
import os
from dataclasses import asdict

from ascend_patches.cli import machine
from ascend_patches.cli.report import Report, table
from ascend_patches.errors import PatchError
from ascend_patches.patching import live, workers


def run(args: argparse.Namespace) -> Report:
    if args.live:
        if args.vllm or args.device or args.vllm_ascend or args.cann:
            raise PatchError("--live shows this host, so it takes no other machine's versions.")
        return _live()
    facts, records = machine.states(args)
    described = machine.describe(facts)
    warnings = [text for text in (workers.plugin_exclusion(os.environ), *facts.problems) if text]
    rows = [(r.id, r.state, r.backend, r.reason) for r in records]
    return Report(
        {"patches": list(map(asdict, records)), "machine": described, "warnings": warnings},
        f"{machine.headline(described)}\n\n{table(('PATCH', 'STATE', 'BACK END', 'REASON'), rows)}",
        ok=all(record.state != "failed" for record in records),
    )


def _live() -> Report:
    found = live.workers()
    sections = [
        f"worker {worker['pid']}, rank {worker['rank']}, of server process {worker['parent']}\n"
        + table(
            ("PATCH", "STATE", "BACK END", "CALLS", "REASON"),
            [
                (p["id"], p["state"], p["backend"], p["calls"], p["reason"])
                for p in worker["patches"]
            ],
        )
        for worker in found
    ]
    nobody = "No patched worker runs on this host. If a server does, check its VLLM_PLUGINS."
    return Report({"workers": found}, "\n\n".join(sections) or nobody)
