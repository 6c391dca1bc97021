"""`ascend-patches report`. It reads nothing of a running server's, so it meets no prompt."""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from tqdm import tqdm

from ascend_patches import __version__
from ascend_patches.cli import bench
from ascend_patches.cli.output import Report, table
from ascend_patches.cli.redact import redact
from ascend_patches.core import settings
from ascend_patches.core.facts import Facts
from ascend_patches.errors import PatchError
from ascend_patches.patching import process
from ascend_patches.patching.detect import software_versions

SUMMARY = "Write one Markdown file to attach to a bug report. It needs a free chip."
_INTRODUCTION = f"""# Report of ascend_patches {__version__}

Keys, names of hosts and users, addresses and folders were replaced with marks such as `<host>`.
Nothing was sent anywhere. Read this file before you pass it on.
"""
_OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "PYTHONIOENCODING": "utf-8"}
_PASSED, _ATTENTION = "passed", "needs attention"
_LOG_LINES, _LOG_BYTES = 120, 1 << 18
# For a part to show where it hangs, and then for a killed one to end.
_GRACE_SECONDS = 10


class _Part(NamedTuple):
    title: str
    code: str
    seconds: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", metavar="FILE", help="a new file; default: ascend-patches-report-TIME.md"
    )


def run(args: argparse.Namespace) -> Report:
    named = time.strftime("ascend-patches-report-%Y%m%d-%H%M%S.md")
    path, rows = Path(os.path.expanduser(named if args.output is None else args.output)), []
    try:
        # Written part by part, since a fault of the chip may take the host down.
        with path.open("x", encoding="utf-8") as file:
            print(_INTRODUCTION, file=file, flush=True)
            for part in (progress := tqdm(_parts(), unit="part", leave=False)):
                progress.set_description(part.title)
                print(f"## {part.title}\n", file=file, flush=True)
                os.fsync(file.fileno())
                started = time.monotonic()
                outcome, text = _run(part)
                rows.append((part.title, round(time.monotonic() - started), outcome))
                print(f"Result: {outcome}, after {rows[-1][1]} s.\n\n{text}", file=file, flush=True)
    except OSError as error:
        raise PatchError(
            f"cannot write {path} ({error.strerror}). Name a new file with --output."
        ) from error
    parts = [dict(zip(("part", "seconds", "result"), row, strict=True)) for row in rows]
    ok = all(row[-1] == _PASSED for row in rows)
    return Report(
        {"ok": ok, "file": str(path), "parts": parts},
        f"{table(('PART', 'SECONDS', 'RESULT'), rows)}\n\n"
        f"Wrote {path}. Nothing was sent. Read it, and then attach it to your bug report.",
        ok,
    )


def _parts() -> list[_Part]:
    def command(*words: str) -> str:
        return f"from ascend_patches.cli.main import main; sys.exit(main({words!r}))"

    return [
        _Part("Versions and settings", f"import {__name__} as own; own.show_versions()", 60),
        _Part("Chip, patches and the last self-check", command("status", "--all"), 300),
        _Part("A new self-check, and verify", command("verify"), 1800),
        _Part("Bench of the sampling step", command("bench", *bench.step_patches()), 900),
    ]


def show_versions() -> None:
    """Loads neither vLLM nor the driver, so it answers when they do not."""
    manager = process.manager()
    known = software_versions(Facts(None, None)) | {
        "python": platform.python_version(),
        "platform": platform.platform(),
    }
    for name in settings.names_set(os.environ, (*manager.patches, *manager.services)):
        known[name] = os.environ[name]
    print(table(("NAME", "VALUE"), [row for row in known.items() if row[1]]))


def _run(part: _Part) -> tuple[str, str]:
    """Return the part's outcome, and what it printed, as Markdown."""
    # Files, since a pipe would stay open for as long as any process that the part has started.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as log:
        started = time.monotonic()
        try:
            status = _status_of(part, out, log)
        except OSError as error:
            return f"did not start ({error.strerror})", ""
        shown, logged = _lines_of(out), _lines_of(log)[-_LOG_LINES:]
    if status == 0:
        return _PASSED, _block(shown)
    if time.monotonic() - started >= part.seconds:
        outcome = "was stopped at its time limit"
    elif status == 1 and shown:
        outcome = _ATTENTION
    else:
        outcome = f"failed with status {status}"
    return outcome, _block(shown) + (f"\nThe end of its log:\n\n{_block(logged)}" if logged else "")


def _status_of(part: _Part, out: IO[bytes], log: IO[bytes]) -> int | None:
    # Our own path, since `-c` would let a folder named vllm in this one hide the real package.
    code = (
        f"import faulthandler, sys; sys.path[:] = {sys.path!r}; faulthandler.enable(); "
        f"faulthandler.dump_traceback_later({part.seconds}, exit=True)\n{part.code}"
    )
    child = subprocess.Popen(
        [sys.executable, "-u", "-c", code],
        stdin=subprocess.DEVNULL,
        stdout=out,
        stderr=log,
        env=os.environ | _OFFLINE,
        start_new_session=True,
    )
    try:
        with suppress(subprocess.TimeoutExpired):
            child.wait(part.seconds + _GRACE_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # with any compiler that it has left
    with suppress(subprocess.TimeoutExpired):  # a process inside the driver may never end
        child.wait(_GRACE_SECONDS)
    return child.returncode


def _lines_of(file: IO[bytes]) -> list[str]:
    """A long file loses its start, with the cut line, in which half a key could not be found."""
    start = file.seek(max(file.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
    lines = file.read().decode(errors="replace").rstrip().split("\n")[bool(start) :]
    # A progress bar keeps its last state, as on a terminal.
    return [line.rstrip().rpartition("\r")[2] for line in lines] if any(lines) else []


def _block(lines: list[str]) -> str:
    """Indented, so that no text can end the block."""
    return textwrap.indent(redact("".join(f"{line}\n" for line in lines), os.environ), "    ")
