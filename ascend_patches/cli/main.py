"""Parses the command line, and prints each subcommand's report as a table or as JSON."""

import argparse
import contextlib
import importlib
import json
import sys
from collections.abc import Sequence

from ascend_patches import __version__
from ascend_patches.errors import PatchError
from ascend_patches.patching import process


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0, or 1 when something needs attention, or 2 for bad input."""
    args = _parser().parse_args(argv)
    if process.manager().error:
        return 2  # importing the package has already said why
    try:
        # vLLM logs to standard output, which must hold the report alone.
        with contextlib.redirect_stdout(sys.stderr):
            report = importlib.import_module(f"ascend_patches.cli.{args.command}").run(args)
    except PatchError as error:
        if error is not process.manager().error:
            print(f"ascend-patches: {error}", file=sys.stderr)
        return 2
    print(json.dumps(report.data, indent=2) if args.json else report.text)
    return 0 if report.ok else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ascend-patches", description="See, prove and time the patches to vLLM on Ascend."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--json", action="store_true", help="print JSON instead of a table")
        return command

    status = add("status", "Show each patch's state, and why.")
    status.add_argument("--live", action="store_true", help="show this host's running workers")
    explain = add("explain", "Say what a patch mends, what it rebinds, and when it can go.")
    explain.add_argument("id", metavar="ID")
    for command in (status, explain):
        other = command.add_argument_group("to answer for another machine")
        other.add_argument("--vllm", metavar="VERSION")
        other.add_argument("--device", metavar="PROFILE", help="910b, 910c, 950, 310p, cuda or cpu")
        other.add_argument("--vllm-ascend", metavar="VERSION")
        other.add_argument("--cann", metavar="VERSION")

    verify = add("verify", "Run each patch on this device, against a plain reference.")
    bench = add("bench", "Time each patch beside the original on this device.")
    for command in (verify, bench):
        command.add_argument("ids", nargs="*", metavar="ID", help="default: all that apply")
    bench.add_argument(
        "--save",
        nargs="?",
        const="",
        metavar="FILE",
        help="keep the measured sparse/dense crossover for later starts",
    )

    drift = add("drift", "Say whether another release has changed what the patches rely on.")
    drift.add_argument(
        "source",
        metavar="VERSION|WHEEL|DIR",
        help="a vLLM version, vllm-ascend==VERSION, or a wheel, sdist or folder of either",
    )
    drift.add_argument(
        "--against",
        metavar="VERSION|WHEEL|DIR",
        help="compare with this, and show both sides (default: the nearest pinned release)",
    )
    return parser
