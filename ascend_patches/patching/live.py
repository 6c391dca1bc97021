"""Lets `status --live` see running workers, through files: no port, and no work in a step.

A worker's background thread rewrites `<name>.json` when something has changed. The worker holds
a lock on `<name>.lock`; the kernel frees it when the worker dies, however it dies.
"""

import atexit
import fcntl
import json
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ascend_patches import runtime
from ascend_patches.patching.manager import PatchStatus

Snapshot = Callable[[], list[PatchStatus]]
_INTERVAL_SECONDS = 1.0
_snapshot: Snapshot | None = None


def publish(snapshot: Snapshot) -> None:
    global _snapshot
    if _snapshot is None:
        _snapshot = snapshot
        _start()
        # vLLM does not call plugins again in a forked worker.
        os.register_at_fork(after_in_child=_start_in_child)


def workers() -> list[dict[str, Any]]:
    """Read the live workers' reports, and clear away what dead ones left."""
    found = []
    for lock in _root().glob("ascend_patches-*/*.lock"):
        # A worker may end at any point, and another user's folder may be closed to us.
        with suppress(OSError, ValueError):
            if _is_held(lock):
                found.append(json.loads(lock.with_suffix(".json").read_text()))
            else:
                _remove(lock)
    return sorted(found, key=lambda worker: (worker["parent"], worker["rank"] or 0))


def _root() -> Path:
    # Not TMPDIR: a server and the operator's shell seldom share it.
    return Path(os.environ.get("ASCEND_PATCHES_LIVE_DIR") or "/tmp")


def _start() -> None:
    threading.Thread(target=_report_forever, name="ascend_patches.live", daemon=True).start()


def _start_in_child() -> None:
    runtime.calls.clear()  # or any helper that a worker forks would pass for a worker
    _start()


def _report_forever() -> None:
    assert _snapshot is not None
    # Front ends and engine cores load plugins too, but have no rank and sample nothing.
    while _rank() is None and not runtime.calls:
        time.sleep(_INTERVAL_SECONDS)
    try:
        lock = _claim()
        written, rank = None, None
        while True:
            rank = _rank() if rank is None else rank
            state = (rank, _snapshot())
            if state != written or not (lock.exists() and lock.with_suffix(".json").exists()):
                lock = lock if lock.exists() else _claim()  # a cleaner of /tmp has been by
                report = {"pid": os.getpid(), "parent": os.getppid(), "rank": rank}
                draft = lock.with_suffix(".draft")
                draft.write_text(json.dumps({**report, "patches": list(map(asdict, state[1]))}))
                draft.replace(lock.with_suffix(".json"))
                written = state
            time.sleep(_INTERVAL_SECONDS)
    except OSError as error:
        runtime.logger.warning(
            "ascend_patches: `status --live` will not show this worker: %s. "
            "Set ASCEND_PATCHES_LIVE_DIR to a folder that it can write to.",
            error,
        )


def _claim() -> Path:
    folder = _root() / f"ascend_patches-{os.getuid()}"
    folder.mkdir(mode=0o755, parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    # Containers that share the folder may repeat a pid.
    lock = folder / f"{os.getpid()}-{uuid.uuid4().hex[:8]}.lock"
    # Named only once it is locked, so that no reader takes it for a dead worker's.
    unnamed = lock.with_suffix(".new")
    fcntl.lockf(os.open(unnamed, os.O_CREAT | os.O_RDWR, 0o644), fcntl.LOCK_EX)
    unnamed.replace(lock)
    atexit.register(_leave, lock, os.getpid())
    return lock


def _leave(lock: Path, owner: int) -> None:
    # A forked child inherits this handler, but not the lock.
    if os.getpid() == owner:
        _remove(lock)


def _is_held(lock: Path) -> bool:
    if lock.name.startswith(f"{os.getpid()}-") and _snapshot is not None:
        return True  # closing our own lock file would release it
    with lock.open() as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return True
    return False


def _remove(lock: Path) -> None:
    for suffix in (".json", ".draft", ".lock"):
        lock.with_suffix(suffix).unlink(missing_ok=True)


def _rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    # The main thread may be importing the module, or tearing its group down.
    with suppress(AttributeError, ValueError, RuntimeError):
        if distributed and distributed.is_initialized():
            return int(distributed.get_rank())
    return None
