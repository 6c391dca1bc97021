"""Lets `status --live` see running workers, through files: no port, and no work in a step."""

import functools
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

from ascend_patches.core import files, runtime
from ascend_patches.core.facts import Facts
from ascend_patches.core.gates import decide, holds
from ascend_patches.core.registry.records import Patch
from ascend_patches.core.settings import Settings
from ascend_patches.errors import PatchError, summarise
from ascend_patches.patching import audit, live_files
from ascend_patches.patching.detect import software_versions
from ascend_patches.patching.manager import Manager

_INTERVAL_SECONDS = 1.0
# An unchanged report is written this often, so that its time shows that the worker lives.
_HEARTBEAT_SECONDS = 10
_STALE_SECONDS = 3 * _HEARTBEAT_SECONDS
_asked_at: float | None = None


@functools.cache
def publish(manager: Manager) -> None:
    def start(inherited_rank: int | None = None) -> None:
        thread = threading.Thread(
            target=_report_forever, args=(manager, inherited_rank), daemon=True
        )
        thread.name = "ascend_patches.live"
        thread.start()

    def start_in_child() -> None:
        # A helper that a worker forks must not pass for a worker by its calls, or by its rank.
        runtime.forget_counts()
        start(_rank())

    start()
    # vLLM does not call plugins again in a forked worker.
    os.register_at_fork(after_in_child=start_in_child)


@contextmanager
def awaiting_ranks() -> Iterator[None]:
    """A rank that hangs in a step goes on reporting, from its thread. Only its engine can tell."""
    global _asked_at
    _asked_at = time.monotonic()
    try:
        yield
    finally:
        _asked_at = None


def report_of(manager: Manager) -> dict[str, Any]:
    assert manager.facts is not None
    return {
        "pid": os.getpid(),
        "parent": os.getppid(),
        "rank": _rank(),
        "is_worker": _is_a_worker(),
        "versions": software_versions(manager.facts),
        "patches": [
            vars(record) | relevance
            for record, relevance in zip(
                manager.snapshot(), _relevances(manager, manager.facts), strict=True
            )
        ],
        "stalled_seconds": _stalled_seconds(),
        "refused": dict(manager.refused),
        "token_checks": runtime.audited[audit.RANKS],
        "disagreements": runtime.mismatched[audit.RANKS],
        "empty_rows": runtime.empty_rows,
    }


def relevance_of(patch: Patch, facts: Facts) -> dict[str, Any]:
    """Why this release never calls the patch, and whether it would be skipped if turned on."""
    return {
        "unused": next((each.reason for each in patch.unused if holds(each.when, facts)), None),
        "is_for_others": decide(patch, facts, Settings()).state == "skipped",
    }


def reports(all_users: bool = False) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the living processes' reports, and why any of those processes cannot be trusted."""
    found, problems = [], []
    for path in live_files.held(".json", all_users):
        process = f"process {path.stem.partition('-')[0]}"
        try:
            report = files.read_json(path)
            written = datetime.strptime(report["time"], "%Y-%m-%dT%H:%M:%S%z")
            age = int(time.time() - written.timestamp())
            if report["disagreements"]:
                problems.append(f"{process}: the ranks of its engine drew different tokens.")
            if seconds := report["stalled_seconds"]:
                problems.append(f"{process}: its ranks have not answered for {seconds} seconds.")
        except FileNotFoundError:
            continue  # it has just ended
        except (OSError, ValueError, KeyError, TypeError, PatchError) as error:
            problems.append(
                f"{process}: its report cannot be read ({summarise(error)}). Run the version of "
                "ascend-patches that the server has."
            )
            continue
        if age > _STALE_SECONDS:
            problems.append(
                f"{process}: its report is {age} seconds old, so it is frozen, or cannot write "
                f"to {path.parent}."
            )
        found.append({**report, "age_seconds": age})
    return sorted(found, key=lambda report: (report["parent"], report["rank"] or 0)), problems


@functools.lru_cache(maxsize=1)
def _relevances(manager: Manager, facts: Facts) -> list[dict[str, Any]]:
    return [relevance_of(patch, facts) for patch in manager.patches]


def _report_forever(manager: Manager, inherited_rank: int | None) -> None:
    # Any process that vLLM starts loads plugins, and most have nothing to say.
    while manager.facts is None or not (
        _rank() not in (None, inherited_rank) or runtime.calls or _stalled_seconds()
    ):
        time.sleep(_INTERVAL_SECONDS)
    lock, written, written_at, failing = None, None, 0.0, False
    while True:
        try:
            report = report_of(manager)
            if lock is None or not lock.exists():  # a cleaner of /tmp may have been by
                lock = live_files.claim()
            is_old = time.monotonic() - written_at > _HEARTBEAT_SECONDS
            if report != written or is_old or not lock.with_suffix(".json").exists():
                now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
                files.write_json(lock.with_suffix(".json"), {**report, "time": now})
                written, written_at = report, time.monotonic()
            failing = False
        except Exception as error:  # or the last report would pass for the present one
            if not failing:
                runtime.logger.warning(
                    "ascend_patches: `status --live` cannot show this worker for now: %s. %s.",
                    summarise(error),
                    "Set ASCEND_PATCHES_LIVE_DIR to a folder that it can write to"
                    if isinstance(error, OSError)
                    else "Please report it",
                )
            failing = True
        time.sleep(_INTERVAL_SECONDS)


def _stalled_seconds() -> int:
    asked_at = _asked_at
    seconds = int(time.monotonic() - asked_at) if asked_at else 0
    return seconds if seconds > _STALE_SECONDS else 0


def _is_a_worker() -> bool:
    """Front ends and engine cores call patches too, but in an engine only a worker has a rank."""
    is_in_an_engine = "vllm.v1.engine.core" in sys.modules
    return _rank() is not None or (bool(runtime.calls) and not is_in_an_engine)


def _rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    # The main thread may be importing the module, or tearing its group down.
    with suppress(AttributeError, ValueError, RuntimeError):
        if distributed and distributed.is_initialized():
            return int(distributed.get_rank())
    return None
