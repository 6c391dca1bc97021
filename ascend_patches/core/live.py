"""Lets `status --live` see running workers, through files: no port, and no work in a step.

A worker's background thread rewrites `<name>.json` when something has changed. The worker holds
a lock on `<name>.lock`; the kernel frees it when the worker dies, however it dies.
"""

import atexit
import fcntl
import os
import re
import stat
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ascend_patches.core import files, runtime
from ascend_patches.core.notices import PatchStatus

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
            if not _is_a_workers(lock):
                continue
            if _is_held(lock):
                found.append(files.read_json(lock.with_suffix(".json")))
            else:
                _remove(lock)
    return sorted(found, key=lambda worker: (worker["parent"], worker["rank"] or 0))


def _is_a_workers(lock: Path) -> bool:
    """The live folder is shared, so know our files by their exact name, kind and owner."""
    folder, file = lock.parent.lstat(), lock.lstat()
    return (
        lock.parent.name == f"ascend_patches-{folder.st_uid}"
        and stat.S_ISDIR(folder.st_mode)
        and re.fullmatch(r"\d+-[0-9a-f]{8}", lock.stem) is not None
        and stat.S_ISREG(file.st_mode)
        and (file.st_uid, file.st_size) == (folder.st_uid, 0)
    )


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
    lock, written, rank, failing = None, None, None, False
    while True:
        rank = _rank() if rank is None else rank
        report = {"pid": os.getpid(), "parent": os.getppid(), "rank": rank}
        state = {**report, "patches": list(map(asdict, _snapshot()))}
        try:
            if lock is None or not lock.exists():  # a cleaner of /tmp may have been by
                lock = _claim()
            if state != written or not lock.with_suffix(".json").exists():
                files.write_json(lock.with_suffix(".json"), state)
            written, failing = state, False
        except OSError as error:
            if not failing:
                runtime.logger.warning(
                    "ascend_patches: `status --live` cannot show this worker for now: %s. "
                    "Set ASCEND_PATCHES_LIVE_DIR to a folder that it can write to.",
                    error,
                )
            failing = True
        time.sleep(_INTERVAL_SECONDS)


def _claim() -> Path:
    folder = _root() / f"ascend_patches-{os.getuid()}"
    folder.mkdir(mode=0o755, parents=True, exist_ok=True)
    if folder.is_symlink() or folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} is a link, or belongs to another user")
    # Containers that share the folder may repeat a pid.
    lock = folder / f"{os.getpid()}-{uuid.uuid4().hex[:8]}.lock"
    # Named only once it is locked, so that no reader takes it for a dead worker's.
    unnamed = lock.with_suffix(".new")
    descriptor = os.open(unnamed, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o644)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
        unnamed.replace(lock)
    except OSError:
        os.close(descriptor)
        unnamed.unlink()
        raise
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
    for path in (*lock.parent.glob(f"{lock.stem}.json.*.draft"), lock.with_suffix(".json"), lock):
        path.unlink(missing_ok=True)


def _rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    # The main thread may be importing the module, or tearing its group down.
    with suppress(AttributeError, ValueError, RuntimeError):
        if distributed and distributed.is_initialized():
            return int(distributed.get_rank())
    return None
