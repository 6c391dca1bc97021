"""Lets `status --live` see running workers, through files: no port, and no work in a step."""

import functools
import os
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from ascend_patches.core import files, runtime
from ascend_patches.errors import summarise
from ascend_patches.patching import live_files
from ascend_patches.patching.detect import software_versions
from ascend_patches.patching.manager import Manager

_INTERVAL_SECONDS = 1.0
# An unchanged report is written this often, so that its time shows that the worker lives.
_HEARTBEAT_SECONDS = 10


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


def report_of(manager: Manager) -> dict[str, Any]:
    assert manager.facts is not None
    return {
        "pid": os.getpid(),
        "parent": os.getppid(),
        "rank": _rank(),
        "is_worker": _is_a_worker(),
        "versions": software_versions(manager.facts),
        "patches": list(map(asdict, manager.snapshot())),
    }


def reports() -> list[dict[str, Any]]:
    found = []
    for path in live_files.held(".json"):
        with suppress(OSError, ValueError):
            found.append(files.read_json(path))
    return sorted(found, key=lambda report: (report["parent"], report["rank"] or 0))


def _report_forever(manager: Manager, inherited_rank: int | None) -> None:
    # Any process that vLLM starts loads plugins, and most have nothing to say.
    while manager.facts is None or (_rank() in (None, inherited_rank) and not runtime.calls):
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
