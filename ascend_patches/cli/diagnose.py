"""`ascend-patches diagnose FILE|-`."""

import argparse
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from ascend_patches.cli import machine
from ascend_patches.cli.output import Report
from ascend_patches.core.facts import base_release, is_untagged
from ascend_patches.core.settings import profile_named
from ascend_patches.diagnosis import reading
from ascend_patches.diagnosis.cures import Cure, Machine, cure_by, machine_of, profile_of
from ascend_patches.diagnosis.patterns import Patterns
from ascend_patches.diagnosis.scan import MAX_ERRORS, Error, Scan
from ascend_patches.errors import PatchError
from ascend_patches.patching import process
from ascend_patches.patching.detect import installed_builds

SUMMARY = "Find the errors in a server's log, and name the patch that cures each."
_HOPEFUL = ("cures", "may cure")
_TITLES = {"vllm": "vLLM", "vllm_ascend": "vllm-ascend", "chip": "chip", "cann": "CANN"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "log", metavar="FILE|-", help="a log, a .gz or .bz2 of one, or - for standard input"
    )
    machine.add_arguments(parser)


def run(args: argparse.Namespace) -> Report:
    given, here = _given(args), _here()
    patches = {patch.id: patch for patch in process.manager().patches}
    scan = Scan(Patterns(patches.values()))
    errors = scan.read(reading.blocks(args.log))
    if not scan.lines:
        raise PatchError(
            f"the log {args.log} is empty. For a pod that has restarted, use `kubectl logs "
            "--previous`; to pipe a server's errors too, add 2>&1."
        )
    # An error may come before the line that names a version.
    first = {fact: values[0] for fact, values in scan.facts.items() if values}
    overall = machine_of(given, first, here)
    found, sections, has_cure = [], [_describe(overall)], False
    for error in errors:
        its = machine_of(given, first | error.facts, here)
        applied = error.facts.get("applied", "")
        cures = [cure_by(patches[id], its, applied, error.is_unconfirmed) for id in error.patches]
        has_cure |= any(cure.verdict in _HOPEFUL for cure in cures)
        found.append(
            {
                "line": error.line,
                "count": error.count,
                "message": error.message,
                "place": error.place or None,
                "evidence": error.evidence or None,
                "machine": {fact: known.value for fact, known in its.items()},
                "cured_by": [cure.id for cure in cures if cure.verdict == "cures"],
                "patches": list(map(asdict, cures)),
            }
        )
        sections.append("\n  ".join(_account(error, cures, its if its != overall else None)))
    notes = list(_notes(scan))
    data = {
        "ok": not errors,
        "lines": scan.lines,
        "machine": {fact: asdict(known) for fact, known in overall.items()},
        "errors": found,
        "notes": notes,
    }
    if has_cure:
        end = (
            "Install ascend_patches beside vLLM on every node, and restart. "
            "`ascend-patches explain ID` says what a patch changes."
        )
    elif errors:
        end = ""
    else:
        end = (
            f"No error found in {scan.lines:,} lines. Wrong or slow output logs none: "
            "`ascend-patches status` lists the patches for those."
        )
    return Report(data, "\n\n".join(filter(None, (*sections, "\n".join(notes), end))), not errors)


def _given(args: argparse.Namespace) -> dict[str, str]:
    """Checked before the log is read, which may take a while."""
    given = {fact: value for fact in ("vllm", "vllm_ascend") if (value := vars(args)[fact])}
    for fact, value in given.items():
        given[fact] = str(base_release(value, f"--{fact.replace('_', '-')}", "Write one as 1.2.3."))
    given |= {"cann": str(machine.cann_option(args.cann))} if args.cann else {}
    return given | ({"chip": profile_named(args.device, "--device").name} if args.device else {})


def _here() -> dict[str, str]:
    """The device is not asked: a server may be using it."""
    device = process.manager().settings.device
    here = {"chip": device.name} if device else {}
    builds = installed_builds(os.environ)
    return here | {b.package: str(b.release) for b in builds if not is_untagged(b.release)}


def _describe(known: Machine) -> str:
    return ", ".join(
        f"{title} {known[fact].value} ({known[fact].source})"
        if fact in known
        else f"{title} unknown"
        for fact, title in _TITLES.items()
        if fact in known or fact in ("vllm", "chip")
    )


def _account(error: Error, cures: Sequence[Cure], other: Machine | None) -> Iterator[str]:
    times = f", {error.count:,} times" if error.count > 1 else ""
    yield f"line {error.line}{times}: {error.message}"
    if error.evidence:
        yield error.evidence
    if error.place:
        yield f"in {error.place}"
    if other:
        yield f"on {_describe(other)}"
    if error.is_echo and not cures:
        yield "This follows from an error in a worker. Give the log from before it, of every node."
        return
    if error.hides_another:
        yield (
            "With async scheduling, vLLM logs this in place of an error in the sampler. To see "
            "that one, start the server with --no-async-scheduling."
        )
    for cure in cures:
        if cure.verdict in _HOPEFUL:
            doubt = f" ({cure.reason})" if cure.reason else ""
            yield f"{cure.id} {cure.verdict} it{doubt}."
        else:
            yield f"{cure.id}, {cure.verdict}: {cure.reason}"
    if not any(cure.verdict in _HOPEFUL for cure in cures):
        yield f"No patch cures this{' here' if cures else ''}."


def _notes(scan: Scan) -> Iterator[str]:
    if len(versions := scan.facts.get("vllm", [])) > 1:
        yield (
            f"The log names vLLM {' and '.join(versions)}. Each error is judged by the last "
            "version before it, so give each server's log apart."
        )
    if len({profile_of(chip) for chip in scan.facts.get("chip", [])} - {None}) > 1:
        yield f"The log names several chips ({', '.join(scan.facts['chip'])}). Add --device."
    if scan.refused:
        yield (
            f"Tracebacks of bad requests that the server refused: {scan.refused:,}. They are not "
            "errors: the client was told the cause, and the server went on."
        )
    if scan.left_out:
        yield f"{scan.left_out:,} more errors are left out: the limit is {MAX_ERRORS} kinds."
    yield from (f"ascend_patches itself logged: {message}" for message in scan.own_messages)
