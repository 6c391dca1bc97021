"""Mooncake's transfer engine, by which a decode server reads a prefill server's KV cache.

The chips' own link is a loopback socket here. Only memory that was registered can be reached.
"""

import ctypes
import socket
import socketserver
import struct
import threading
from collections.abc import Sequence

_REQUEST = struct.Struct("QQ")  # an address, and a size
_DONE, _FAILED = 0, -1


class TransferEngine:
    def initialize(self, host: str, handshake: str, protocol: str, device: str) -> int:
        self._regions: dict[int, int] = {}
        is_registered = self._is_registered

        class Reads(socketserver.StreamRequestHandler):
            def handle(self) -> None:
                while request := self.rfile.read(_REQUEST.size):
                    if not is_registered(*_REQUEST.unpack(request)):
                        return
                    self.wfile.write(ctypes.string_at(*_REQUEST.unpack(request)))

        self._server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Reads)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return _DONE

    def get_rpc_port(self) -> int:
        return self._server.server_address[1]

    def register_memory(self, address: int, size: int) -> int:
        self._regions[address] = size
        return _DONE

    def batch_transfer_sync_read(
        self, peer: str, local: Sequence[int], remote: Sequence[int], sizes: Sequence[int]
    ) -> int:
        port = int(peer.rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as link, link.makefile("rb") as replies:
            for here, there, size in zip(local, remote, sizes, strict=True):
                link.sendall(_REQUEST.pack(there, size))
                data = replies.read(size)
                if len(data) < size or not self._is_registered(here, size):
                    return _FAILED
                ctypes.memmove(here, data, size)
        return _DONE

    def _is_registered(self, address: int, size: int) -> bool:
        return any(0 <= address - start <= room - size for start, room in self._regions.items())
