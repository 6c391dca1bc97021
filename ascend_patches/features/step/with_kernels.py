"""The kernels' back end: which launches a step takes. It keeps nothing from step to step."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_patches.device import backend
from ascend_patches.device.tensors import penalise, upload_all
from ascend_patches.features.step import columns
from ascend_patches.features.step.options import Array, Options
from ascend_patches.features.step.rows import Logprobs, Release, Rows, as_type, is_processed

_KERNELS, _LAUNCH = f"{__package__}.kernels", "ascend_patches.device.launch"
# In logits. A 910B's buffer holds no larger ones: the offline compile shows that.
_BLOCK, _TILE, _EDITED_TILE = 1024, 4096, 2048
# On a GPU. The longer a program's passes over its row, the more it takes.
_WARPS = {"describe_v1": 1, "describe_v2": 1, "accept": 1, "keep": 8, "score": 16}
_MOST_DRAFTS = 128  # as in vLLM


class Marks(NamedTuple):
    """What only the host knows; see kernels/describe.py. Most batches need no upload."""

    of_all: int = 0
    by_request: Tensor | None = None
    seeded: Tensor | None = None
    key: bytes = b""

    def renewed(self, marks: Array, seeded: Array | None, device: torch.device) -> "Marks":
        seeded = np.empty(0, np.int64) if seeded is None else seeded
        if (key := marks.tobytes() + b"|" + seeded.tobytes()) == self.key:
            return self
        by_request, rows = upload_all(device, marks.astype(np.int32), seeded.astype(np.int64))
        return Marks(0, by_request, rows if len(seeded) else None, key)


class KernelRows(Rows):
    """The runner's file calls `describe` first, and sets `edited` or `penalties` if it has them."""

    block = _BLOCK
    edited: Tensor | None = None
    penalties: tuple[Tensor, Tensor] | None = None  # V2's counts and prompts' bits, by slot

    def __init__(
        self, logits: Tensor, table: Tensor, token_type: torch.dtype, marks: Marks,
        options: Callable[[], Options], seeded: Array | None, scored: Array | bool,
    ) -> None:  # fmt: skip
        self.logits, self.table, self._marks = logits, table, marks
        self.options, self.seeded, self.scored = options, seeded, scored
        self._device, (self._rows, vocab) = table.device, logits.shape
        self._shape = (vocab, self.block, max(1 << ((vocab - 1) // self.block).bit_length(), 8))
        self._stats = table.new_empty((self._rows, 4, self._shape[2]))
        self.tokens = table.new_empty(self._rows, dtype=token_type)
        # In place of an int32 tensor that this step does not have.
        self.spare = self.tokens if token_type is torch.int32 else self.tokens.view(torch.int32)

    def describe(self, kernel: str, requests: int, *tensors: Tensor, more: tuple[int, ...]) -> None:
        marks = self._marks.by_request
        self._launch(
            "describe", kernel, requests, self.table, self.spare if marks is None else marks,
            *tensors, requests, self._rows, int(marks is not None), self._marks.of_all, *more,
        )  # fmt: skip

    def widened(self) -> Tensor:
        """An fp32 tensor of the logits' shape, in which only the edited rows are filled."""
        self.edited, vocab = self.table.new_empty(self.logits.shape), self._shape[0]
        self._launch(
            "passes", "widen", self._rows * -(-vocab // _TILE),
            self.logits, self.logits.stride(0), self.edited, self.table, self._rows, vocab, _TILE,
        )  # fmt: skip
        return self.edited

    def draw(self, release: Release | None, mode: str) -> Tensor:
        edited, penalties = self.edited, self.penalties
        self._reading = (
            self.logits, self.logits.stride(0),
            *((self.table, 0) if edited is None else (edited, edited.shape[0])),
            *((*penalties, len(penalties[0])) if penalties else (self.spare, self.spare, 0)),
            self.table, self._stats, self._rows,
        )  # fmt: skip
        self._scan(self._reading, True, mode.startswith("raw"))
        self._by_row("drawing", "draw", self._rows, *self._reading, self.tokens)
        self.bests = [self.table[:, columns.BEST]]
        if release and (seeded := self._marks.seeded) is not None:
            theirs = release(self._filtered(seeded), seeded)
            self.tokens.index_copy_(0, seeded, as_type(theirs, self.tokens.dtype))
        return self.tokens

    def score(self, tokens: Tensor, count: int, mode: str) -> Logprobs:
        logits, shape = self.logits, (self._rows, 1 + count)
        if is_processed(mode):
            logits = self._filtered(None)
            self._scan((logits, logits.stride(0), *self._reading[2:]), False, True)
        out = tokens.new_empty(shape), self.table.new_empty(shape), self.spare.new_empty(self._rows)
        self._by_row(
            "scoring", "score", self._rows, logits, logits.stride(0), self.table, self._stats,
            tokens, *out, self._rows, count, int(mode.endswith("logprobs")),
            int(logits is self.logits),
        )  # fmt: skip
        return out

    def accept(self, ends: Tensor, requests: int, places: int, *counts: Tensor) -> Tensor:
        """The tokens by request, with -1 after its last. V2's two `counts` follow them."""
        out = self.tokens.new_empty((requests, places))
        self._launch(
            "drawing", "accept", requests, self.tokens, self.table, ends, out,
            *(counts or (self.spare, self.spare)), requests, self._rows, places, len(counts),
        )  # fmt: skip
        return out

    def inputs_of(self, row: int) -> tuple[Tensor, Tensor]:
        about, logits = self.table[row], self.logits[row].float()
        source, slot = about[columns.SOURCE], about[columns.SLOT]
        if self.edited is not None:
            logits = torch.where(source < 0, logits, _row_at(self.edited, source))
        if self.penalties:
            counts, words = (_row_at(table, slot) for table in self.penalties)
            drafts = self.table[max(row - _MOST_DRAFTS, 0) : row, columns.DRAFT]
            back = torch.arange(len(drafts), 0, -1, dtype=torch.float32, device=logits.device)
            counts, follows = counts.float(), (back <= about[columns.DEPTH]) & (drafts >= 0)
            if row:
                counts.index_add_(0, drafts.clamp(0, len(logits) - 1).int(), follows.float())
            (bits,) = upload_all(logits.device, np.int32(1) << np.arange(32, dtype=np.int32))
            seen = ((words[:, None] & bits).flatten()[: len(logits)] != 0) | (counts != 0)
            strengths = about[columns.REPETITION : columns.PRESENCE + 1]
            logits = penalise(logits, counts, seen & (slot >= 0), *strengths)
        return logits, about[:2]

    def _scan(self, reading: tuple[Any, ...], draws: bool, scores: bool) -> None:
        has_edits = draws and (self.edited is not None or self.penalties is not None)
        tile = _EDITED_TILE if has_edits else _TILE
        tiles, programs = -(-self._shape[0] // tile), _launcher("passes", "scan", self._device)[1]
        each = min(self._rows * tiles // programs + 1, tiles)
        self._launch(
            "passes", "scan", self._rows * -(-tiles // each),
            *reading, each, int(draws), int(scores), *self._shape, tile, has_edits,
        )  # fmt: skip

    def _filtered(self, chosen: Tensor | None) -> Tensor:
        count = self._rows if chosen is None else chosen.shape[0]
        out = self.table.new_empty((count, self._shape[0]))
        rows = self.table.view(torch.int64) if chosen is None else chosen
        self._by_row(
            "drawing", "keep", count, *self._reading, rows, count, int(chosen is not None), out
        )
        return out

    def _by_row(self, module: str, kernel: str, rows: int, *arguments: Any) -> None:
        self._launch(module, kernel, rows, *arguments, *self._shape)

    def _launch(self, module: str, kernel: str, work: int, *arguments: Any) -> None:
        launcher, programs = _launcher(module, kernel, self._device)
        launcher(min(work, programs), *arguments)


@functools.cache
def _launcher(module: str, kernel: str, device: torch.device) -> tuple[Any, int]:
    """With the number of its programs that fill the device."""
    launch, warps = backend.kernels(_LAUNCH), _WARPS.get(kernel, 4)
    function = getattr(backend.kernels(f"{_KERNELS}.{module}"), kernel)
    return launch.Launcher(function, num_warps=warps), launch.programs_for(device, warps)


def _row_at(table: Tensor, row: Tensor) -> Tensor:
    return table.index_select(0, row.clamp(0, len(table) - 1).int().view(1))[0]
