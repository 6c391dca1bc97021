"""`ascend-patches disable ID` and `enable ID`."""

import argparse
from pathlib import Path
from typing import Any

from ascend_patches.cli import machine
from ascend_patches.cli.output import Report
from ascend_patches.errors import summarise
from ascend_patches.patching import live, live_files
from ascend_patches.server import control

SUMMARY = {
    "disable": "Take a patch out of the servers that run on this host, without a restart.",
    "enable": "Put back a patch that `disable` took out.",
}
_NOBODY = (
    "No patched engine of this user runs on this host. Run this as the server's user, where its "
    "engine runs (of several nodes, the first), with the same ASCEND_PATCHES_LIVE_DIR (default: "
    "/tmp)."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID")


def run(args: argparse.Namespace) -> Report:
    name = args.id.lower()
    # A server may have a site's patches that this shell does not know.
    reports, _ = live.reports()
    if not any(patch["id"] == name for report in reports for patch in report["patches"]):
        machine.patch_named(name)
    order = {"id": name, "enable": args.command == "enable"}
    servers = [_tell(path, order) for path in live_files.held(".sock")]
    lines = [f"engine {server['pid']}: {_outcome(name, server)}." for server in servers]
    ok = bool(servers) and all(server["states"] for server in servers)
    return Report({"id": name, "ok": ok, "engines": servers}, "\n".join(lines) or _NOBODY, ok)


def _tell(path: Path, order: control.Message) -> dict[str, Any]:
    try:
        answer = control.send(path, order)
    except OSError as error:
        answer = {"refusal": f"it cannot be reached ({summarise(error)}). See `status --live`"}
    pid = int(path.stem.partition("-")[0])
    return {"pid": pid, "refusal": None, "states": [], "under_way": False, **answer}


def _outcome(name: str, server: dict[str, Any]) -> str:
    if server["under_way"]:
        return (
            f"the order is sent, but a rank has stalled. Each rank switches {name} before its "
            "next step. See `status --live`"
        )
    if server["refusal"]:
        return f"not changed: {server['refusal']}"
    return f"{name} is {' or '.join(sorted(set(server['states'])))} on every rank"
