"""Each request's distinct tokens and their counts, brought up to date from its new tokens."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch

from ascend_patches.features.history.watched_output import WatchedOutput
from ascend_patches.features.penalties.v1_index import Array
from ascend_patches.features.penalties.v1_table import ListTable

_ONLY_DRAFTED = -1


class Tally:
    """A request's share of the tallies. The requests keep those alive, and nothing else does."""

    __slots__ = ("owner", "slot")

    def __init__(self, owner: "TokenTallies") -> None:
        self.owner, self.slot = owner, owner.table.new_slot()

    def __del__(self) -> None:
        self.owner.table.finished.append(self.slot)


def flatten(lists: Sequence[list[int]]) -> tuple[Array, Array]:
    """Return the lists' lengths, and all of their tokens."""
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    return lengths, np.fromiter(chain.from_iterable(lists), np.int64)


def _array(values: Sequence[int]) -> Array:
    return np.fromiter(values, np.int64, len(values))


def _distinct(values: Array) -> Array:
    values = np.sort(values)
    return values[np.concatenate(([True], values[1:] != values[:-1]))] if len(values) else values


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
    """Lists the ids from `first` on, as columns of logits that are `vocab` wide.

    A step handles all requests at once, as arrays: Python would cost a microsecond a token.
    """

    def __init__(self, device: torch.device, first: int, vocab: int) -> None:
        self.first, self.vocab, self.table = first, vocab, ListTable(device)
        self._penalised = np.zeros(0, bool)
        self._slot_list: list[int] = []
        self._slots = _array([])
        # The last call's slots and drafts, and the lengths that it gave.
        self._drafted: tuple[list[int], list[bytes], Array] | None = None

    def catch_up(
        self, outputs: Sequence[WatchedOutput], drafts: tuple[Array, Array] | None
    ) -> tuple[Array, Array]:
        """Count new tokens, and list unseen drafts for one step. Return starts and lengths."""
        table = self.table
        if table.finished:
            table.release_finished()
            self._drafted = None
        t: Tally | None
        slot_list = [t.slot for output in outputs if (t := output.summary) and t.owner is self]
        if len(slot_list) < len(outputs):
            slot_list, self._drafted = self._admit(outputs), None
        if slot_list != self._slot_list:
            self._slot_list, self._slots = slot_list, _array(slot_list)
        slots = self._slots
        tokens, owners = _take_unread(outputs, slot_list)
        if tokens:
            all_once = owners == slot_list
            new = self._columns(slots if all_once else _array(owners), _array(tokens))
            one_each = all_once or len(set(owners)) == len(owners)
            if not (one_each and table.count_one_each(*new)):
                self._count(*new)
            self._drafted = None
        lengths = table.lengths
        if drafts is not None:
            # Both samplers come with the same drafts in a step.
            step = (slot_list, [part.tobytes() for part in drafts])
            if not self._drafted or self._drafted[:2] != step:
                self._drafted = (*step, self._list_drafts(slots.repeat(drafts[0]), drafts[1]))
            lengths = self._drafted[2]
        return table.starts[slots], lengths[slots]

    def _admit(self, outputs: Sequence[WatchedOutput]) -> list[int]:
        lists, slots = {}, []
        for output in outputs:
            tally: Tally | None = output.summary
            if tally is None or tally.owner is not self:
                tally = output.summary = Tally(self)
                output.read = len(output)
                self._penalised.resize(len(self.table.starts), refcheck=False)
                self._penalised[tally.slot] = output.penalised
                if output.penalised:
                    lists[tally.slot] = self._tally_of(output)
            slots.append(tally.slot)
        self.table.fill(lists)
        return slots

    def _tally_of(self, output: WatchedOutput) -> tuple[Array, Array]:
        prompt, said = (_array(tokens) - self.first for tokens in (output.prompt, output))
        prompt, said = (part[(part >= 0) & (part < self.vocab)] for part in (prompt, said))
        columns = _distinct(np.concatenate((prompt, said), dtype=np.int32))
        return columns, np.bincount(columns.searchsorted(np.sort(said)), minlength=len(columns))

    def _columns(self, slots: Array, tokens: Array) -> tuple[Array, Array]:
        columns = tokens - self.first
        # Read as unsigned, a negative column is out of range too.
        ours = (columns.view(np.uint64) < self.vocab) & self._penalised[slots]
        return slots[ours], columns[ours]

    def _count(self, slots: Array, columns: Array) -> None:
        places = self.table.find(slots, columns)
        (unseen,) = (places < 0).nonzero()
        if len(unseen):
            keys = (slots * self.vocab + columns)[unseen]
            distinct = _distinct(keys)
            given, _ = self.table.append(*np.divmod(distinct, self.vocab), 0, keep=True)
            places[unseen] = given[distinct.searchsorted(keys)]
        self.table.count(slots, places)

    def _list_drafts(self, slots: Array, tokens: Array) -> Array:
        slots, columns = self._columns(slots, tokens)
        keys = _distinct((slots * self.vocab + columns)[self.table.find(slots, columns) < 0])
        return self.table.append(*np.divmod(keys, self.vocab), _ONLY_DRAFTED, keep=False)[1]
