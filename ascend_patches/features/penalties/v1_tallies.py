"""Each request's distinct tokens and their counts, brought up to date from its new tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import chain, count

import numpy as np
import torch

from ascend_patches.features.history.watched_output import WatchedOutput
from ascend_patches.features.penalties.v1_table import Array, ListTable

_ONLY_DRAFTED = -1


class Tally:
    """A request's share of the tallies. The requests keep those alive, and nothing else does."""

    __slots__ = ("owner", "places", "slot")

    def __init__(self, owner: "TokenTallies", tokens: list[int]) -> None:
        self.owner, self.slot = owner, owner.table.new_slot()
        # Where each token is in the slot's list.
        self.places = dict(zip(tokens, count()))

    def __del__(self) -> None:
        self.owner.table.finished.append(self.slot)


def flatten(lists: Sequence[list[int]]) -> tuple[Array, Array]:
    """Return the lists' lengths, and all of their tokens."""
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    return lengths, np.fromiter(chain.from_iterable(lists), np.int64)


def _array(values: list[int]) -> Array:
    return np.fromiter(values, np.int64, len(values))


class TokenTallies:
    """Lists the ids from `first` on, as columns of logits that are `vocab` wide.

    Python only looks tokens up. All else is done for the whole batch at once, on arrays.
    """

    def __init__(self, device: torch.device, first: int, vocab: int) -> None:
        self.first, self.vocab, self.table = first, vocab, ListTable(device)

    def catch_up(
        self, outputs: Sequence[WatchedOutput], drafts: Sequence[list[int]] | None
    ) -> tuple[Array, Array]:
        """Count new tokens, and list unseen drafts for one step. Return starts and lengths."""
        table = self.table
        table.release_finished()
        tallies = [tally for output in outputs if (tally := output.tally) and tally.owner is self]
        if len(tallies) < len(outputs):
            tallies = self._admit(outputs)
        slots, counted = self._take_unread(outputs, tallies)
        owners, places, tokens = _array(counted).reshape(-1, 3).T
        is_new = places >= table.lengths[owners]
        lengths = table.lengths.copy()
        np.maximum.at(lengths, owners, places + 1)
        needs = lengths
        if drafts:
            drafters, unseen = self._unseen(outputs, tallies, drafts)
            needs = lengths + np.bincount(drafters, minlength=len(lengths))
        table.make_room(needs)
        table.lengths[:] = lengths
        listed, counts = table.cells
        cells = table.starts[owners] + places
        listed[cells], counts[cells[is_new]] = tokens - self.first, 0
        np.add.at(counts, cells, np.int32(1))
        table.note_written(cells)
        if drafts:
            nth = np.arange(len(drafters)) - drafters.searchsorted(drafters)
            cells = table.starts[drafters] + lengths[drafters] + nth
            listed[cells], counts[cells] = unseen, _ONLY_DRAFTED
            table.note_written(cells)
        return table.starts[slots], needs[slots]

    def _admit(self, outputs: Sequence[WatchedOutput]) -> list[Tally]:
        prompts = {}
        for output in outputs:
            if output.tally is None or output.tally.owner is not self:
                tokens = self._distinct(output.prompt) if output.penalised else []
                output.tally, output.read = Tally(self, tokens), 0
                prompts[output.tally.slot] = tokens
        table = self.table
        needs = table.lengths.copy()
        needs[list(prompts)] = list(map(len, prompts.values()))
        table.make_room(needs)
        # Their rooms are new, so they hold zeros and are yet to be sent to the device.
        for slot, tokens in prompts.items():
            table.cells[0, table.starts[slot] :][: len(tokens)] = _array(tokens) - self.first
        table.lengths[:] = needs
        return [output.tally for output in outputs if output.tally]

    def _distinct(self, prompt: Sequence[int]) -> list[int]:
        tokens = sorted(set(prompt))
        end = self.first + self.vocab
        return tokens[bisect_left(tokens, self.first) : bisect_left(tokens, end)]

    def _take_unread(
        self, outputs: Sequence[WatchedOutput], tallies: list[Tally]
    ) -> tuple[Array, list[int]]:
        """Return the slots, and each new token's slot, place and id. A third of a step's cost."""
        first, end = self.first, self.first + self.vocab
        slots = [tally.slot for tally in tallies]
        counted: list[int] = []
        for output, tally in zip(outputs, tallies, strict=True):
            if output.penalised:
                places = tally.places
                for token in output[output.read :]:
                    if first <= token < end:
                        counted += tally.slot, places.setdefault(token, len(places)), token
                output.read = len(output)
        return _array(slots), counted

    def _unseen(
        self, outputs: Sequence[WatchedOutput], tallies: list[Tally], drafts: Sequence[list[int]]
    ) -> tuple[Array, Array]:
        """Return the slots and columns of the drafts that no list has, in order and once each."""
        first, vocab = self.first, self.vocab
        keys = {
            tally.slot * vocab + token - first
            for output, tally, tokens in zip(outputs, tallies, drafts, strict=False)
            if output.penalised
            for token in tokens
            if token not in tally.places and first <= token < first + vocab
        }
        return np.divmod(np.sort(np.fromiter(keys, np.int64, len(keys))), vocab)
