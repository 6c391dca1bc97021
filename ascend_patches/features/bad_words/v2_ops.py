"""Bad words for requests whose history lives on the device, in slots.

A slot's table holds its words by level, longest word first. Level 0 is each word's last token,
level 1 the token before that, and so on; a level leaves out the words that are too short for it.
So a level is contiguous, and the table is no larger for one long word:

    prompt length, where each level starts, where the last one ends (twice), the levels
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch

from ascend_patches.device import backend
from ascend_patches.device.tensors import put_columns, upload
from ascend_patches.features.history.slots import Histories, Step, suits_kernels

OPERATION = "v2_bad_words"
_EMPTY_TABLE = 4


class SlotBadWords:
    def __init__(self, histories: Histories, slots: int, most_tokens: int, vocab: int) -> None:
        self._histories, self._vocab = histories, vocab
        with torch.inference_mode(False):
            shape = (slots, 2 * most_tokens + _EMPTY_TABLE)
            self._tables = histories.lengths.new_zeros(shape, dtype=torch.int32)
        self._staged: dict[int, list[int]] = {}
        self._word_counts = [0] * slots
        self._depths = [0] * slots

    def stage(self, slot: int, words: Sequence[Sequence[int]]) -> None:
        """Replace a slot's words. One with an id outside the vocabulary can never be sampled."""
        usable = [word for word in words if word and min(word) >= 0 and max(word) < self._vocab]
        if not usable and not self._word_counts[slot]:
            return
        levels: list[list[int]] = [[] for _ in range(max(map(len, usable), default=1))]
        for word in sorted(usable, key=len, reverse=True):
            for level, token in zip(levels, reversed(word), strict=False):
                level.append(token)
        starts = list(accumulate(map(len, levels), initial=len(levels) + 3))
        self._staged[slot] = [*starts, starts[-1], *chain.from_iterable(levels)]
        self._word_counts[slot], self._depths[slot] = len(usable), len(levels)

    def flush(self, prompt_lens: np.ndarray[Any, Any]) -> None:
        if not self._staged:
            return
        rows = np.zeros((len(self._staged), self._tables.shape[1]), np.int32)
        for row, (slot, table) in zip(rows, self._staged.items(), strict=True):
            row[0], row[1 : 1 + len(table)] = prompt_lens[slot], table
        device = self._tables.device
        self._tables[upload(np.fromiter(self._staged, np.int64), device)] = upload(rows, device)
        self._staged.clear()

    def apply(self, logits: torch.Tensor, step: Step) -> None:
        if suits_kernels(logits, step, self._vocab):
            backend.run(OPERATION, self._apply_triton, self._apply_torch, logits, step)
        else:
            self._apply_torch(logits, step)

    @cached_property
    def _launch(self) -> Any:
        kernels = backend.kernels(f"{__package__}.kernels")
        return kernels.prepare(*self._histories, self._tables, self._vocab)

    def _apply_triton(self, logits: torch.Tensor, step: Step) -> None:
        self._launch(logits, *step)

    def _apply_torch(self, logits: torch.Tensor, step: Step) -> None:
        if not (logits.numel() and any(self._word_counts)):
            return
        histories, total_lens = self._histories
        device = logits.device
        slots, inputs, positions = (tensor.long() for tensor in step)
        tables, totals = self._tables[slots], total_lens[slots].long()
        rows = torch.arange(len(slots), device=device)
        lanes = torch.arange(max(self._word_counts), device=device)

        def level_of(level: int) -> tuple[torch.Tensor, torch.Tensor]:
            places = tables[:, 1 + level, None] + lanes
            tokens = tables.gather(1, places.clamp(max=tables.shape[1] - 1))
            return tokens, places < tables[:, 2 + level, None]

        banned, reaches = level_of(0)
        matched = reaches & (slots[:, None] >= 0)
        for level in range(1, max(self._depths)):
            expected, long_enough = level_of(level)
            reaches = reaches & long_enough
            at = (totals + positions - level).clamp(0, histories.shape[1] - 1)
            home = histories.device
            committed = histories[slots.to(home), at.to(home)].to(device).long()
            drafted = inputs[(rows - level + 1).clamp(min=0)]
            token = torch.where(level <= positions, drafted, committed)
            in_output = level <= totals - tables[:, 0] + positions
            matched &= ~reaches | (in_output[:, None] & (expected == token[:, None]))
        lowest = logits.new_full(banned.shape, -torch.inf)
        put_columns(logits, torch.where(matched, banned, -1), lowest)
