"""A server takes many seconds to open its port, while other engines start beside it."""

import socket

import pytest

from tests.e2e.operating.conftest import reserved_address


def test_a_reserved_port_is_kept_for_its_server_across_restarts():
    host, port = reserved_address().split(":")
    for _ in range(2):
        with socket.socket() as other, pytest.raises(OSError, match="already in use"):
            other.bind((host, int(port)))
        socket.create_server((host, int(port))).close()
