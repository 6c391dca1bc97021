"""The files through which a running process is found, in a folder that other programs share.

A process holds a lock on `<name>.lock`, and its other files start with `<name>.` too. The kernel
frees the lock when the process dies, however it dies.
"""

import atexit
import fcntl
import os
import re
import stat
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ascend_patches.core import settings

_ours: dict[Path, int] = {}  # with the pid that holds each, since a forked child holds none


def claim() -> Path:
    folder = _root() / f"ascend_patches-{os.getuid()}"
    folder.mkdir(mode=0o755, parents=True, exist_ok=True)
    if folder.is_symlink() or folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} is a link, or belongs to another user")
    # Containers that share the folder may repeat a pid.
    lock = folder / f"{os.getpid()}-{uuid.uuid4().hex[:8]}.lock"
    # Named only once it is locked, so that no reader takes it for a dead process's.
    unnamed = lock.with_suffix(".new")
    descriptor = os.open(unnamed, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o644)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
        _ours[lock] = os.getpid()
        unnamed.replace(lock)
    except OSError:
        os.close(descriptor)
        unnamed.unlink()
        raise
    return lock


def held(suffix: str, all_users: bool = False) -> Iterator[Path]:
    """Find the living processes' files of one kind, and clear away what dead ones left."""
    users = "*" if all_users else os.getuid()
    for lock in sorted(_root().glob(f"ascend_patches-{users}/*.lock")):
        # A process may end at any point, and another user's folder may be closed to us.
        with suppress(OSError):
            if not _is_ours(lock):
                continue
            if not _is_held(lock):
                _remove(lock)
            elif lock.with_suffix(suffix).exists():
                yield lock.with_suffix(suffix)


def _root() -> Path:
    # Not TMPDIR: a server and the operator's shell seldom share it.
    return settings.path(os.environ, "ASCEND_PATCHES_LIVE_DIR", "/tmp")


def _is_ours(lock: Path) -> bool:
    """Know our files by their exact name, kind and owner."""
    folder, file = lock.parent.lstat(), lock.lstat()
    return (
        lock.parent.name == f"ascend_patches-{folder.st_uid}"
        and stat.S_ISDIR(folder.st_mode)
        and re.fullmatch(r"\d+-[0-9a-f]{8}", lock.stem) is not None
        and stat.S_ISREG(file.st_mode)
        and (file.st_uid, file.st_size) == (folder.st_uid, 0)
    )


def _is_held(lock: Path) -> bool:
    if _ours.get(lock) == os.getpid():
        return True  # closing our own lock file would release it
    with lock.open() as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return True
    return False


def _remove(lock: Path) -> None:
    drafts = lock.parent.glob(f"{lock.stem}.json.*.draft")
    for path in (*drafts, *map(lock.with_suffix, (".json", ".sock", ".lock"))):
        path.unlink(missing_ok=True)


@atexit.register
def _leave() -> None:
    for lock, holder in _ours.items():
        if holder == os.getpid():
            with suppress(OSError):
                _remove(lock)
