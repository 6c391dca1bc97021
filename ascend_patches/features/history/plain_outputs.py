"""Follows output lists that nobody watches, by comparing each with a copy of its own."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ascend_patches.features.history.watched_output import WatchedOutput


class PlainOutputs:
    def __init__(self) -> None:
        self._copies: dict[int, WatchedOutput] = {}
        # Weak, since that tensor may be what holds this.
        self._prompts: Callable[[], torch.Tensor | None] = lambda: None
        self._host_prompts: np.ndarray[Any, Any] = np.zeros((0, 0))

    def watch(
        self, outputs: Sequence[list[int]], prompts: torch.Tensor, edited: bool
    ) -> list[WatchedOutput]:
        """`prompts` has a padded row for each output. A new batch brings a new tensor.

        `edited` ones may differ from the requests' own, and from the last step's.
        """
        if edited or prompts is not self._prompts():
            before, now = self._host_prompts, prompts.cpu().numpy().copy()
            self._prompts, self._host_prompts = weakref.ref(prompts), now
            self._copies = {
                index: copy
                for index, copy in self._copies.items()
                if index < len(now) and np.array_equal(before[index], now[index])
            }
        return [
            output
            if isinstance(output, WatchedOutput) and not edited
            else self._copy_of(index, output)
            for index, output in enumerate(outputs)
        ]

    def _copy_of(self, index: int, output: list[int]) -> WatchedOutput:
        copy = self._copies.get(index)
        if copy is not None:
            kept = len(copy)
            while kept and copy[kept - 1] < 0:
                kept -= 1
            if kept < len(copy):
                del copy[kept:]
            copy.extend(output[kept:])
            if copy == output:
                return copy
        row = self._host_prompts[index].tolist()
        copy = self._copies[index] = WatchedOutput(output, row, True)
        return copy
