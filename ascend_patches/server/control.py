"""Carries one order from the command line to an engine on this host, and its answer back.

It is a Unix socket in the live folder, which takes orders from the server's own user alone. The
engine sends an empty line before it changes anything, and changes nothing if that fails. So a
sender that has stopped listening, with no such line, knows that its order will never be obeyed.
"""

import json
import os
import socket
import socketserver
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
# Gets the order, and a function to call before any change, which raises if the sender has gone.
Obey = Callable[[Message, Callable[[], object]], Message]
_ANSWER_SECONDS = 60
_LONGEST_LINE = 1 << 16
_CHECK_SECONDS = 1
_NO_ANSWER = "its engine, or one of its ranks, does not answer. The order is withdrawn"


def send(path: Path, order: Message) -> Message:
    with socket.socket(socket.AF_UNIX) as connection, _short(path) as address:
        connection.settimeout(_ANSWER_SECONDS)
        connection.connect(address)
        connection.sendall(json.dumps(order).encode() + b"\n")
        received = b""
        with suppress(ConnectionError):
            with suppress(TimeoutError):
                while part := connection.recv(_LONGEST_LINE):
                    received += part
            # What was sent before this can still be read, and nothing can be sent after it.
            connection.shutdown(socket.SHUT_RD)
            received += connection.recv(_LONGEST_LINE)
    if received.strip():
        return dict(json.loads(received))
    return {"under_way": True} if received else {"refusal": _NO_ANSWER}


def listen(obey: Obey) -> None:
    class Handler(socketserver.StreamRequestHandler):
        timeout = _ANSWER_SECONDS

        def handle(self) -> None:
            with suppress(OSError, ValueError):
                self.wfile.write(json.dumps(self.answer()).encode() + b"\n")

        def answer(self) -> Message:
            order = json.loads(self.rfile.readline(_LONGEST_LINE))
            credentials = self.connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            # File modes do not bind root.
            if struct.unpack("iII", credentials)[1] != os.getuid():
                return {"refusal": f"only its own user (uid {os.getuid()}) may switch its patches"}
            return obey(order, lambda: self.wfile.write(b"\n"))

    threading.Thread(
        target=_serve_forever, args=(Handler,), name="ascend_patches.control", daemon=True
    ).start()


class _Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    timeout = _CHECK_SECONDS


def _serve_forever(handler: type[socketserver.BaseRequestHandler]) -> None:
    lock, failing = None, False
    while True:
        try:
            if lock is None or not lock.exists():  # a cleaner of /tmp may have been by
                lock = live_files.claim()
            path = lock.with_suffix(".sock")
            path.unlink(missing_ok=True)
            with _short(path) as address, _Server(address, handler) as server:
                path.chmod(0o600)
                failing = False
                while path.exists() and lock.exists():
                    server.handle_request()
        except OSError as error:
            if not failing:
                runtime.logger.warning(
                    "ascend_patches: `disable` and `enable` cannot reach this server for now: %s. "
                    "Set ASCEND_PATCHES_LIVE_DIR to a folder that it can write to.",
                    error,
                )
            failing = True
            time.sleep(_CHECK_SECONDS)


@contextmanager
def _short(path: Path) -> Iterator[str]:
    """A socket's address has at most 107 bytes, and a folder's path may have more."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
