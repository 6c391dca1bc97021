"""Parses the command line, and prints each subcommand's report as a table or as JSON."""

import argparse
import contextlib
import importlib
import io
import json
import os
import signal
import sys
from collections.abc import Sequence

from ascend_patches import __version__
from ascend_patches.errors import PatchError
from ascend_patches.patching import process

_COMMANDS = (
    "status",
    "explain",
    "verify",
    "bench",
    "disable",
    "enable",
    "drift",
    "diagnose",
    "report",
)
_MODULES = {"disable": "switch", "enable": "switch", "report": "bug_report"}


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0, or 1 when something needs attention, or 2 for bad input."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # the locale may be ASCII
    try:
        try:
            return _run(_parser().parse_args(argv))
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader has seen enough. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _run(args: argparse.Namespace) -> int:
    manager = process.manager()
    manager.notices.is_a_command = True
    if manager.error:
        return 2  # importing the package has already said why
    try:
        # vLLM logs to standard output, which must hold the report alone.
        with contextlib.redirect_stdout(sys.stderr):
            report = args.run(args)
    except PatchError as error:
        if error is not manager.error:
            print(f"ascend-patches: {error}", file=sys.stderr)
        return 2
    print(json.dumps(report.data, indent=2) if args.json else report.text)
    return 2 if manager.file_over_limit or not report.is_checked else 0 if report.ok else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ascend-patches", description="See, prove and time the patches to vLLM on Ascend."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"ascend_patches.cli.{_MODULES.get(name, name)}")
        summary = module.SUMMARY[name] if isinstance(module.SUMMARY, dict) else module.SUMMARY
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--json", action="store_true", help="print JSON instead of a table")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
