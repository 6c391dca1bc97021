"""The table that holds every request's list, on the host, and its copy on the device."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ascend_patches.device.tensors import has_index_put, upload

Array = np.ndarray[Any, Any]
# In cells of 8 bytes. vLLM has given the device's memory away before any request comes, so the
# device keeps 64 MiB at most. The cells past that are sent at each step, 8 MiB at a time.
_MOST_ON_DEVICE = 1 << 23
_WINDOW = 1 << 20
_SMALLEST = 1 << 12
_LEAST_SPARE = 128


class ListTable:
    """`cells [2, size]` holds tokens, then counts. A slot's list is one run of cells.

    A list that outgrows its room moves to the end. When the table is full, or mostly unused, the
    lists are packed into a new one, so its size follows what they hold.
    """

    def __init__(self, device: torch.device) -> None:
        self.cells = np.zeros((2, _SMALLEST), np.int32)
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
            self._pack()

    def make_room(self, needs: Array) -> None:
        """Let each slot's list grow to its entry of `needs`."""
        (short,) = (needs > self._rooms).nonzero()
        if not len(short):
            return
        self._rooms[short] = needs[short] + np.maximum(needs[short] // 4, _LEAST_SPARE)
        if self._end + self._rooms[short].sum() > self.cells.shape[1]:
            self._pack()
        else:
            self._move_to_the_end(short, self.cells)

    def note_written(self, cells: Array) -> None:
        self._written.append(cells)

    def take_changes(self) -> tuple[Array, Array]:
        """Return the places in the flattened mirror that are out of date, and their values."""
        cells, self._written = np.concatenate([self.starts[:0], *self._written]), []
        cells = cells[cells < self._sent]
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
        if places.shape[0]:
            self._mirror.view(-1).index_put_((places,), values)
        end = min(self._end, self._mirrored)
        for start in range(self._sent, end, _WINDOW):
            fresh = slice(start, min(start + _WINDOW, end))
            for mirrored, kept in zip(self._mirror, self.cells, strict=True):
                mirrored[fresh] = upload(kept[fresh], self._device)
        self._sent = end
        return self._mirror

    def _pack(self) -> None:
        size = max(1 << (int(self._rooms.sum()) * 3 // 2).bit_length(), _SMALLEST)
        old, self.cells = self.cells, np.zeros((2, size), np.int32)
        self._mirror, self._end, self._sent = None, 0, 0
        self._move_to_the_end(self._rooms.nonzero()[0], old)

    def _move_to_the_end(self, slots: Array, source: Array) -> None:
        rooms = self._rooms[slots]
        starts = self._end + rooms.cumsum() - rooms
        moves = np.array((self.starts[slots], starts, self.lengths[slots])).T
        for old, new, length in moves.tolist():
            self.cells[:, new : new + length] = source[:, old : old + length]
        self.starts[slots] = starts
        self._end += int(rooms.sum())
