"""What may happen to a server while it answers. None of it may change an answer."""

import pytest

from tests.e2e.requests import Request
from tests.e2e.whole.client import ask


def others_hang_up(server):
    other = Request("w020w021", {"max_tokens": 99, "ignore_eos": True, "stream": True})
    assert ask(server.http, other, heard=lambda: True).error is None


def cache_reset(server):
    server.post("/reset_prefix_cache?reset_running_requests=true")


def pause(server):
    server.post("/pause?mode=keep&clear_cache=false", "/resume")


def pause_and_reset(server):
    server.post("/pause?mode=keep", "/resume")


_KEEPS_REQUESTS = pytest.mark.vllm(">=0.17")
DISTURBANCES = [
    others_hang_up,
    cache_reset,
    pytest.param(pause, marks=_KEEPS_REQUESTS),
    pytest.param(pause_and_reset, marks=_KEEPS_REQUESTS),
]
