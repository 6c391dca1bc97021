"""Streams and events. Work runs at once; they only keep track of who has waited for whom.

Each stream carries a vector clock: `stream.seen[other]` is the last of `other`'s ticks that is
sure to have finished before anything that is queued on `stream` from now on.
"""

import itertools
from collections import Counter
from contextlib import contextmanager

_ids = itertools.count()
_host_has_seen = Counter()


class Stream:
    def __init__(self, device=None, priority=0, **kwargs):
        self.npu_stream = next(_ids)
        self._seen = Counter()

    @property
    def seen(self):
        return self._seen | _host_has_seen

    def tick(self):
        """Queue one piece of work, and return its number."""
        self._seen[self] += 1
        return self._seen[self]

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self._seen |= event.seen

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        self.record_event().synchronize()

    def query(self):
        return True


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.seen = Counter()

    def record(self, stream=None):
        self.seen = (stream or current_stream()).seen

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        _host_has_seen.update(self.seen - _host_has_seen)

    def query(self):
        return True


_default = Stream()
_stack = [_default]


def default_stream(device=None):
    return _default


def current_stream(device=None):
    return _stack[-1]


def set_stream(stream):
    _stack[-1] = stream


@contextmanager
def stream(stream):
    _stack.append(stream or current_stream())
    try:
        yield
    finally:
        _stack.pop()


def synchronize(device=None):
    current_stream().synchronize()
