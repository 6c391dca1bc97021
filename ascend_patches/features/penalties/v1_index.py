"""Finds tokens' places in their lists, for a whole batch at once.

A dict for each request would do, but its cache misses come one after another, and double a step.
"""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
# A list has one bucket for this many cells of its room, so a bucket is very rarely full.
CELLS_A_BUCKET = 4
_ENTRIES = 15
MISSING, UNKNOWN = -1, -2


class PlaceIndex:
    """A bucket is one cache line: its entries, then their number.

    Each method takes, for each column, the start and the room of its list. Dividing the column by
    the list's buckets gives its bucket, and a quotient. An entry is `quotient * room + place + 1`.
    """

    def __init__(self, cells: int) -> None:
        self._buckets = np.zeros((cells // CELLS_A_BUCKET, _ENTRIES + 1), np.int32)

    def find(self, starts: Array, rooms: Array, columns: Array) -> Array:
        """Return places; or MISSING; or UNKNOWN, where a full bucket may have left one out."""
        buckets, bases = _hash(starts, rooms, columns)
        rows = self._buckets.take(buckets, 0)
        nearest = _nearest(rows, bases)
        return np.where(nearest < rooms, nearest, MISSING - (rows[:, -1] == _ENTRIES))

    def find_or_add(self, starts: Array, rooms: Array, columns: Array, ends: Array) -> Array | None:
        """For one column a list. A missing one gets the place `ends`. None if a bucket is full."""
        buckets, bases = _hash(starts, rooms, columns)
        rows = self._buckets.take(buckets, 0)
        filled = rows[:, -1]
        if filled.max() == _ENTRIES:
            return None
        places = np.minimum(_nearest(rows, bases), ends)
        is_new = places == ends
        self._buckets[buckets, filled] = (bases + places) * is_new
        self._buckets[buckets, -1] = filled + is_new
        return places

    def add(self, starts: Array, rooms: Array, columns: Array, places: Array) -> None:
        buckets, bases = _hash(starts, rooms, columns)
        order = buckets.argsort()
        buckets = buckets[order]
        lanes = self._buckets[buckets, -1] + ranks(buckets)
        fits = lanes < _ENTRIES
        buckets = buckets[fits]
        self._buckets[buckets, lanes[fits]] = (bases + places)[order[fits]]
        np.add.at(self._buckets[:, -1], buckets, np.int32(1))

    def copy(self, start: int, source: "PlaceIndex", its_start: int, room: int) -> None:
        to, origin, count = (cells // CELLS_A_BUCKET for cells in (start, its_start, room))
        self._buckets[to : to + count] = source._buckets[origin : origin + count]


def ranks(ordered: Array) -> Array:
    """Number each run of equal values from 0."""
    return np.arange(len(ordered)) - ordered.searchsorted(ordered)


def _nearest(rows: Array, bases: Array) -> Array:
    """Read as unsigned, the entries of all other quotients come to the room or more."""
    return np.subtract(rows.T[:_ENTRIES], bases, dtype=np.int32, order="C").view(np.uint32).min(0)


def _hash(starts: Array, rooms: Array, columns: Array) -> tuple[Array, Array]:
    quotients, buckets = np.divmod(columns, rooms // CELLS_A_BUCKET)
    return starts // CELLS_A_BUCKET + buckets, quotients * rooms + 1
