"""`ascend-patches disable ID` and `enable ID`."""

import argparse
import os
from pathlib import Path
from typing import Any

from ascend_patches.cli import machine
from ascend_patches.cli.report import Report
from ascend_patches.errors import summarise
from ascend_patches.patching import live, live_files
from ascend_patches.server import control

SUMMARY = {
    "disable": "Take a patch out of the servers that run on this host, without a restart.",
    "enable": "Put back a patch that `disable` took out.",
}
_NOBODY = (
    "No patched engine runs on this host. Run this where the server's engine runs (of several "
    "nodes, the first), with the same ASCEND_PATCHES_LIVE_DIR (default: /tmp)."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID")


def run(args: argparse.Namespace) -> Report:
    name = args.id.lower()
    # A server may have a site's patches that this shell does not know.
    if not any(patch["id"] == name for report in live.reports() for patch in report["patches"]):
        machine.patch_named(name)
    order = {"id": name, "enable": args.command == "enable"}
    servers = [_tell(path, order) for path in live_files.held(".sock")]
    lines = [
        f"engine {server['pid']}: "
        + (
            f"not changed: {server['refusal']}."
            if server["refusal"]
            else f"{name} is {' or '.join(sorted(set(server['states'])))} on every rank."
        )
        for server in servers
    ]
    ok = bool(servers) and not any(server["refusal"] for server in servers)
    return Report({"id": name, "ok": ok, "engines": servers}, "\n".join(lines) or _NOBODY, ok)


def _tell(path: Path, order: control.Message) -> dict[str, Any]:
    try:
        owner = path.parent.stat().st_uid
        if owner == os.getuid():
            answer = control.send(path, order)
        else:
            answer = {"refusal": f"only its own user (uid {owner}) may switch its patches"}
    except (OSError, ValueError) as error:
        answer = {"refusal": f"it gave no answer ({summarise(error)}). See `status --live`"}
    return {"pid": int(path.stem.partition("-")[0]), "refusal": None, "states": [], **answer}
