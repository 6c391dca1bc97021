"""Carries one order from the command line to an engine on this host, and its answer back.

It is a Unix socket in the live folder, which takes orders from the server's own user alone.
"""

import json
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ascend_patches.core import runtime
from ascend_patches.patching import live_files

Message = dict[str, Any]
ANSWER_SECONDS = 60
_LONGEST_LINE = 1 << 16
_CHECK_SECONDS = 1


def listen(obey: Callable[[Message], Message]) -> None:
    threading.Thread(
        target=_listen, args=(obey,), name="ascend_patches.control", daemon=True
    ).start()


def send(path: Path, order: Message) -> Message:
    with socket.socket(socket.AF_UNIX) as connection, _short(path) as address:
        connection.settimeout(ANSWER_SECONDS)
        connection.connect(address)
        connection.sendall(json.dumps(order).encode() + b"\n")
        with connection.makefile("rb") as answers:
            answer: Message = json.loads(answers.readline(_LONGEST_LINE))
    return answer


def _listen(obey: Callable[[Message], Message]) -> None:
    lock, failing = None, False
    while True:
        try:
            if lock is None or not lock.exists():  # a cleaner of /tmp may have been by
                lock = live_files.claim()
            path = lock.with_suffix(".sock")
            path.unlink(missing_ok=True)
            with socket.socket(socket.AF_UNIX) as listener:
                with _short(path) as address:
                    listener.bind(address)
                path.chmod(0o600)
                listener.listen()
                listener.settimeout(_CHECK_SECONDS)
                failing = False
                while path.exists() and lock.exists():
                    with suppress(OSError, ValueError):
                        _serve(listener.accept()[0], obey)
        except OSError as error:
            if not failing:
                runtime.logger.warning(
                    "ascend_patches: `disable` and `enable` cannot reach this server for now: %s. "
                    "Set ASCEND_PATCHES_LIVE_DIR to a folder that it can write to.",
                    error,
                )
            failing = True
            time.sleep(_CHECK_SECONDS)


def _serve(connection: socket.socket, obey: Callable[[Message], Message]) -> None:
    with connection, connection.makefile("rb") as orders:
        connection.settimeout(_CHECK_SECONDS)
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        order = json.loads(orders.readline(_LONGEST_LINE))
        # File modes do not bind root.
        if struct.unpack("iII", credentials)[1] != os.getuid():
            answer = {"refusal": f"only its own user (uid {os.getuid()}) may switch its patches"}
        elif not isinstance(order, dict):
            answer = {"refusal": "the order is not understood"}
        else:
            answer = obey(order)
        connection.sendall(json.dumps(answer).encode() + b"\n")


@contextmanager
def _short(path: Path) -> Iterator[str]:
    """A socket's address has at most 107 bytes, and a folder's path may have more."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
