"""Each request's distinct tokens and their counts, in pages that the device mirrors."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from ascend_patches.ops.watched_output import WatchedOutput

Array = np.ndarray[Any, Any]
_ONLY_DRAFTED = -1


class Tally:
    """One request's pages. They go back to the pool when the request is dropped."""

    __slots__ = ("cells", "pages", "pool")

    def __init__(self, pool: "TokenPages") -> None:
        self.pool = pool
        self.pages: list[int] = []
        self.cells: dict[int, int] = {}  # token -> its index in the flattened pool

    def __del__(self) -> None:
        self.pool.free += self.pages


class TokenPages:
    """A pool `[pages, 2, size]` of tokens and counts, for the ids in `range(low, high)`."""

    def __init__(self, device: torch.device, low: int, high: int, size: int) -> None:
        self.low, self.high, self.size = low, high, size
        self.free: list[int] = []
        self._host = np.zeros(0, np.int32)
        self._device = torch.zeros(0, dtype=torch.int32, device=device)

    def catch_up(
        self, outputs: Sequence[WatchedOutput], drafts: Sequence[list[int]] | None
    ) -> tuple[Array, Array, list[int], list[list[int]]]:
        """Count what is new on the host. A draft that is not listed is, for this step only.

        Return the changed cells and their values, then each request's length and pages.
        """
        low, high = self.low, self.high
        listed: list[int] = []  # pairs of a cell and its token
        counted: list[int] = []
        admitted: list[Array] = []
        lengths, pages = [], []
        for output in outputs:
            tally = output.tally
            if tally is None or tally.pool is not self:
                tally = output.tally = Tally(self)
                if output.penalised:
                    admitted.append(self._admit(tally, output))
            elif output.penalised:
                cells = tally.cells
                for token in output[output.read :]:
                    cell = cells.get(token)
                    if cell is None:
                        if not low <= token < high:
                            continue
                        cell = cells[token] = self._cell(tally, len(cells))
                        listed += (cell, token)
                    counted.append(cell)
            output.read = len(output)
            lengths.append(len(tally.cells))
            pages.append(tally.pages)
        drafted = self._list_drafts(outputs, drafts, lengths) if drafts else []
        changed = [*admitted, *self._write(listed, 0), *self._write(drafted, _ONLY_DRAFTED)]
        count_cells = np.array(counted, np.int64) + self.size
        np.add.at(self._host, count_cells, np.int32(1))
        cells_changed = np.concatenate((*changed, count_cells))
        return cells_changed, self._host[cells_changed], lengths, pages

    def on_device(self, cells: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Apply the changes of `catch_up`, and return the pool."""
        if len(self._device) < len(self._host):
            with torch.inference_mode(False):
                grown = torch.zeros(len(self._host), dtype=torch.int32, device=cells.device)
            grown[: len(self._device)] = self._device
            self._device = grown
        if len(cells):
            self._device.index_put_((cells.long(),), values)
        return self._device.view(-1, 2, self.size)

    def _admit(self, tally: Tally, output: WatchedOutput) -> Array:
        history = np.fromiter(chain(output.prompt, output), np.int64)
        is_output = np.arange(len(history)) >= len(output.prompt)
        ours = (history >= self.low) & (history < self.high)
        # Sorted, so that neighbouring lanes read neighbouring logits.
        tokens, places = np.unique(history[ours], return_inverse=True)
        for place in range(0, len(tokens), self.size):
            self._cell(tally, place)
        starts = np.array(tally.pages, np.int64) * 2 * self.size
        cells = (starts[:, None] + np.arange(self.size)).ravel()[: len(tokens)]
        tally.cells.update(zip(tokens.tolist(), cells.tolist(), strict=True))
        self._host[cells] = tokens - self.low
        self._host[cells + self.size] = np.bincount(places[is_output[ours]], minlength=len(tokens))
        return np.concatenate((cells, cells + self.size))

    def _list_drafts(
        self, outputs: Sequence[WatchedOutput], drafts: Sequence[list[int]], lengths: list[int]
    ) -> list[int]:
        low, high = self.low, self.high
        drafted: list[int] = []
        for request, (output, tokens) in enumerate(zip(outputs, drafts, strict=False)):
            if output.penalised and output.tally is not None:
                cells = output.tally.cells
                for token in set(tokens):
                    if token not in cells and low <= token < high:
                        drafted += (self._cell(output.tally, lengths[request]), token)
                        lengths[request] += 1
        return drafted

    def _write(self, pairs: list[int], count: int) -> tuple[Array, ...]:
        if not pairs:
            return ()
        cells, tokens = np.array(pairs, np.int64).reshape(-1, 2).T
        count_cells = cells + self.size
        self._host[cells], self._host[count_cells] = tokens - self.low, count
        return cells, count_cells

    def _cell(self, tally: Tally, place: int) -> int:
        page, lane = divmod(place, self.size)
        if page == len(tally.pages):
            if not self.free:
                held = len(self._host) // (2 * self.size)
                added = max(held, 64)
                self._host = np.pad(self._host, (0, added * 2 * self.size))
                self.free += range(held, held + added)
            tally.pages.append(self.free.pop())
        return tally.pages[page] * 2 * self.size + lane
