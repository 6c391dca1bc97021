"""Each request's distinct tokens and their counts, kept on the host and mirrored on the device."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from ascend_patches.device.tensors import put, upload
from ascend_patches.features.history.watched_output import WatchedOutput

Array = np.ndarray[Any, Any]
_ONLY_DRAFTED = -1


class Tally:
    """A request's hold on a slot, which is free again when the request is dropped."""

    __slots__ = ("owner", "slot")

    def __init__(self, owner: "TokenTallies", slot: int) -> None:
        self.owner, self.slot = owner, slot

    def __del__(self) -> None:
        self.owner.free.append(self.slot)


def flatten(lists: Sequence[list[int]]) -> tuple[Array, Array]:
    """Return the lists' lengths, and all of their tokens."""
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    return lengths, np.fromiter(chain.from_iterable(lists), np.int64)


def _array(values: list[int]) -> Array:
    return np.fromiter(values, np.int64, len(values))


def _take_unread(outputs: Sequence[WatchedOutput], slots: list[int]) -> tuple[list[int], list[int]]:
    """Return the new tokens and each one's slot. This loop is a third of a step's cost."""
    tokens, owners = [], []
    for output, slot in zip(outputs, slots, strict=True):
        read, length = output.read, len(output)
        if read == length - 1:
            tokens.append(output[read])
            owners.append(slot)
        elif read < length:
            tokens += output[read:]
            owners += [slot] * (length - read)
        output.read = length
    return tokens, owners


class TokenTallies:
    """A table `[slots, 2, room]` of tokens, then counts, for the ids from `first` on.

    A step handles all requests at once, as arrays: Python would cost a microsecond a token. A
    token's key is `slot * vocab + column`, and its cell is its index in the flattened table.
    """

    def __init__(self, device: torch.device, first: int, vocab: int) -> None:
        self.first, self.vocab = first, vocab
        self.free: list[int] = []
        self._table = np.zeros((0, 2, 256), np.int32)
        self._lengths = np.zeros(0, np.int64)
        self._penalised = np.zeros(0, bool)
        # By key: one more than the token's place in its slot's list, or 0.
        self._places = np.zeros(0, np.int32)
        self._mirror = torch.zeros(0, dtype=torch.int32, device=device)
        self._written: list[tuple[Array, Array]] = []
        self._batch: list[Tally | None] = []
        self._slot_list: list[int] = []
        self._slots = _array([])

    def catch_up(
        self, outputs: Sequence[WatchedOutput], drafts: tuple[Array, Array] | None
    ) -> tuple[Array, Array]:
        """Count the new tokens, and list unseen drafts for this step. Return slots and lengths."""
        if [output.tally for output in outputs] != self._batch:
            self._change_batch(outputs)
        slots = self._slots
        tokens, owners = _take_unread(outputs, self._slot_list)
        if tokens:
            keys = self._keys(_array(owners), _array(tokens))
            self._remember(keys)
            counted = (keys // self.vocab, self._places[keys] - 1)
            np.add.at(self._table.reshape(-1), self._cells(*counted) + self.room, np.int32(1))
            self._written.append(counted)
        lengths = self._lengths
        if drafts is not None:
            keys = self._keys(slots.repeat(drafts[0]), drafts[1])
            _, lengthened, _ = self._append_unlisted(keys, _ONLY_DRAFTED)
            lengths = lengths + np.bincount(lengthened, minlength=len(lengths))
        return slots, lengths[slots]

    @property
    def room(self) -> int:
        return self._table.shape[2]

    def take_changes(self) -> tuple[Array, Array]:
        """Return the cells written since the last call, and their values."""
        tokens = [self._cells(slots, places) for slots, places in self._written]
        self._written = []
        cells = np.concatenate([self._slots[:0], *tokens, *(cells + self.room for cells in tokens)])
        return cells, self._table.take(cells)

    def mirror(self, cells: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Apply `take_changes` to the device's table, and return it."""
        if self._mirror.shape != self._table.shape:
            with torch.inference_mode(False):
                self._mirror = upload(self._table.copy(), cells.device)
                self._flat_mirror = self._mirror.view(-1)
        elif cells.shape[0]:
            put(self._flat_mirror, cells, values)
        return self._mirror

    def _change_batch(self, outputs: Sequence[WatchedOutput]) -> None:
        self._batch = []  # frees the slots of requests that have finished
        self._slot_list = []
        for output in outputs:
            if output.tally is None or output.tally.owner is not self:
                output.tally, output.read = self._admit(output), 0
            self._slot_list.append(output.tally.slot)
        self._batch, self._slots = [output.tally for output in outputs], _array(self._slot_list)

    def _admit(self, output: WatchedOutput) -> Tally:
        if not self.free:
            self._add_slots()
        slot = self.free.pop()
        self._places[slot * self.vocab :][self._table[slot, 0, : self._lengths[slot]]] = 0
        self._lengths[slot], self._penalised[slot] = 0, output.penalised
        if output.penalised:
            prompt = np.asarray(output.prompt, np.int64)
            self._remember(self._keys(np.full(len(prompt), slot), prompt))
        return Tally(self, slot)

    def _add_slots(self) -> None:
        held = len(self._lengths)
        added = max(held, 8)
        self._table = np.pad(self._table, ((0, added), (0, 0), (0, 0)))
        self._lengths = np.pad(self._lengths, (0, added))
        self._penalised = np.pad(self._penalised, (0, added))
        # Fresh zeros take up no memory until they are written.
        self._places = np.zeros((held + added) * self.vocab, np.int32)
        slots, places = np.nonzero(np.arange(self.room) < self._lengths[:, None])
        self._places[slots * self.vocab + self._table[slots, 0, places]] = places + 1
        self.free += range(held, held + added)

    def _keys(self, owners: Array, tokens: Array) -> Array:
        columns = tokens - self.first
        # Read as unsigned, a negative column is out of range too.
        ours = (columns.view(np.uint64) < self.vocab) & self._penalised[owners]
        return (owners * self.vocab + columns)[ours]

    def _remember(self, keys: Array) -> None:
        keys, owners, places = self._append_unlisted(keys, 0)
        self._places[keys] = places + 1
        self._lengths += np.bincount(owners, minlength=len(self._lengths))

    def _append_unlisted(self, keys: Array, count: int) -> tuple[Array, Array, Array]:
        """Write them past the ends of their lists. Return their keys, slots and places."""
        keys = np.sort(keys[self._places[keys] == 0])
        if not len(keys):
            return keys, keys, keys
        keys = keys[np.concatenate(([True], keys[1:] != keys[:-1]))]
        owners, columns = np.divmod(keys, self.vocab)
        places = self._lengths[owners] + np.arange(len(keys)) - owners.searchsorted(owners)
        if (last := int(places.max())) >= self.room:
            more = (1 << last.bit_length()) - self.room
            self._table = np.pad(self._table, ((0, 0), (0, 0), (0, more)))
        cells, flat = self._cells(owners, places), self._table.reshape(-1)
        flat[cells], flat[cells + self.room] = columns, count
        self._written.append((owners, places))
        return keys, owners, places

    def _cells(self, slots: Array, places: Array) -> Array:
        return slots * (2 * self.room) + places
