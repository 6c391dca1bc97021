"""The table that holds every request's list, on the host, and its copy on the device."""

from collections.abc import Iterator

import numpy as np
import torch

from ascend_patches.device.tensors import has_index_put, upload
from ascend_patches.features.penalties.v1_index import (
    CELLS_A_BUCKET,
    UNKNOWN,
    Array,
    PlaceIndex,
    ranks,
)

# In cells of 8 bytes. vLLM has given the device's memory away before any request comes, so the
# device keeps 64 MiB at most. The cells past that are sent at each step, 8 MiB at a time.
_MOST_ON_DEVICE = 1 << 23
_WINDOW = 1 << 20
_SMALLEST = 1 << 12
# So many new cells go with the step's own changes, and need no copy of their own.
_JOINING = 1 << 14
_LEAST_SPARE = 128


class ListTable:
    """`cells [2, size]` holds tokens, then counts. A slot's list is one run of cells.

    A list that outgrows its room moves to the end. When the table is full, or mostly unused, the
    lists are packed into a new one, so its size follows what they hold.
    """

    def __init__(self, device: torch.device) -> None:
        self.cells = np.zeros((2, _SMALLEST), np.int32)
        self._index = PlaceIndex(_SMALLEST)
        self.starts, self.lengths, self._rooms = np.zeros((3, 0), np.int64)
        # Any thread may add to this, as it drops a request.
        self.finished: list[int] = []
        self._free: list[int] = []
        self._device = device
        self._most_on_device = _MOST_ON_DEVICE if has_index_put() else 0
        self._mirror: torch.Tensor | None = None
        # The cells in use, and how many of them the mirror has, but for those in `_written`.
        self._end = self._sent = 0
        self._written: list[Array] = []

    def new_slot(self) -> int:
        if not self._free:
            held = len(self.starts)
            columns = np.pad((self.starts, self.lengths, self._rooms), ((0, 0), (0, held + 8)))
            self.starts, self.lengths, self._rooms = columns
            self._free += range(held, len(self.starts))
        return self._free.pop()

    def release_finished(self) -> None:
        if not self.finished:
            return
        while self.finished:
            slot = self.finished.pop()
            self.starts[slot] = self.lengths[slot] = self._rooms[slot] = 0
            self._free.append(slot)
        if self.cells.shape[1] > max(6 * self._rooms.sum(), _SMALLEST):
            self._pack(self._rooms)

    def find(self, slots: Array, columns: Array) -> Array:
        """Return each column's place in its slot's list, or a negative number."""
        places = self._index.find(self.starts[slots], self._rooms[slots], columns)
        for at in (places == UNKNOWN).nonzero()[0]:
            (found,) = (self._listed(slots[at]) == columns[at]).nonzero()
            places[at] = found[0] if len(found) else UNKNOWN
        return places

    def fill(self, lists: dict[int, tuple[Array, Array]]) -> None:
        """Give new slots their columns and counts."""
        needs = self.lengths.copy()
        needs[list(lists)] = [max(len(columns), 1) for columns, _ in lists.values()]
        self._make_room(needs)
        for slot, (columns, counts) in lists.items():
            self.cells[:, self.starts[slot] :][:, : len(columns)] = columns, counts
            self.lengths[slot] = len(columns)
            self._index_anew(slot)

    def append(self, slots: Array, columns: Array, count: int, keep: bool) -> tuple[Array, Array]:
        """Write past the lists' ends; `slots` is in order. Return the places and the new lengths.

        What is not kept lasts until the next call.
        """
        places = self.lengths[slots] + ranks(slots)
        lengths = self.lengths + np.bincount(slots, minlength=len(self.lengths))
        self._make_room(lengths)
        starts = self.starts[slots]
        cells = starts + places
        self.cells[0][cells], self.cells[1][cells] = columns, count
        self._written.append(cells)
        if keep:
            self.lengths = lengths
            self._index.add(starts, self._rooms[slots], columns, places)
        return places, lengths

    def count(self, slots: Array, places: Array) -> None:
        cells = self.starts[slots] + places
        np.add.at(self.cells[1], cells, np.int32(1))
        self._written.append(cells)

    def count_one_each(self, slots: Array, columns: Array) -> bool:
        """The common step, in half the array operations. False if it needs the general way."""
        starts, rooms, ends = self.starts[slots], self._rooms[slots], self.lengths[slots]
        if not len(slots) or (ends == rooms).any():
            return False
        places = self._index.find_or_add(starts, rooms, columns, ends)
        if places is None:
            return False
        (listed, counts), cells, is_known = self.cells, starts + places, places != ends
        listed[cells], counts[cells] = columns, counts[cells] * is_known + 1
        self.lengths[slots] = ends + ~is_known
        self._written.append(cells)
        return True

    def take_changes(self) -> tuple[Array, Array]:
        """Return the places in the flattened mirror that are out of date, and their values."""
        cells, self._written = np.concatenate([self.starts[:0], *self._written]), []
        cells, end = cells[cells < self._sent], min(self._end, self._mirrored)
        if self._mirror is not None and 0 < end - self._sent <= _JOINING:
            cells, self._sent = np.concatenate((cells, np.arange(self._sent, end))), end
        places = np.concatenate((cells, cells + self._mirrored))
        return places, self.cells.take(cells, 1).ravel()

    def on_device(
        self, places: torch.Tensor, values: torch.Tensor
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Apply `take_changes`. Yield the parts of the table, each with its first cell."""
        if self._mirrored:
            yield 0, self._updated_mirror(places, values)
        for start in range(self._mirrored, self._end, _WINDOW):
            window = self.cells[:, start : min(start + _WINDOW, self._end)]
            yield start, upload(np.ascontiguousarray(window), self._device)

    @property
    def is_all_mirrored(self) -> bool:
        return self._end <= self._mirrored

    @property
    def _mirrored(self) -> int:
        return min(int(self.cells.shape[1]), self._most_on_device)

    def _updated_mirror(self, places: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        if self._mirror is None:
            with torch.inference_mode(False):
                self._mirror = values.new_empty((2, self._mirrored))
                self._flat_mirror = self._mirror.view(-1)
        if places.shape[0]:
            self._flat_mirror.index_put_((places,), values)
        end = min(self._end, self._mirrored)
        for start in range(self._sent, end, _WINDOW):
            fresh = slice(start, min(start + _WINDOW, end))
            for mirrored, kept in zip(self._mirror, self.cells, strict=True):
                mirrored[fresh] = upload(kept[fresh], self._device)
        self._sent = end
        return self._mirror

    def _listed(self, slot: int) -> Array:
        return self.cells[0, self.starts[slot] :][: self.lengths[slot]]

    def _index_anew(self, slot: int) -> None:
        columns = self._listed(slot)
        self._index.add(self.starts[slot], self._rooms[slot], columns, np.arange(len(columns)))

    def _make_room(self, needs: Array) -> None:
        (short,) = (needs > self._rooms).nonzero()
        if not len(short):
            return
        rooms, wanted = self._rooms.copy(), needs[short]
        wanted += np.maximum(wanted // 4, _LEAST_SPARE)
        # An odd number of buckets spreads the ids that share their low bits.
        rooms[short] = (wanted // CELLS_A_BUCKET + 1 | 1) * CELLS_A_BUCKET
        if self._end + rooms[short].sum() > self.cells.shape[1]:
            self._pack(rooms)
        else:
            self._move_to_the_end(short, rooms[short], self.cells, self._index)

    def _pack(self, rooms: Array) -> None:
        size = max(1 << (int(rooms.sum()) * 3 // 2).bit_length(), _SMALLEST)
        old = self.cells, self._index
        self.cells, self._index = np.zeros((2, size), np.int32), PlaceIndex(size)
        self._mirror, self._flat_mirror, self._end, self._sent = None, torch.empty(0), 0, 0
        (slots,) = rooms.nonzero()
        self._move_to_the_end(slots, rooms[slots], *old)

    def _move_to_the_end(self, slots: Array, rooms: Array, cells: Array, index: PlaceIndex) -> None:
        moves = np.array(
            (slots, rooms, self.starts[slots], self._rooms[slots], self.lengths[slots])
        )
        for slot, room, old_start, old_room, length in moves.T.tolist():
            start = self.starts[slot] = self._end
            self._rooms[slot], self._end = room, start + room
            self.cells[:, start : start + length] = cells[:, old_start : old_start + length]
            if room == old_room:
                self._index.copy(start, index, old_start, room)
            elif length:
                self._index_anew(slot)
