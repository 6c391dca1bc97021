"""A step as the V1 sampler sees it: histories in Python lists, and rows that point at them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np


class HostRows(Sequence[list[int]]):
    """Each row's history, as a request's output and some of its drafts, with nothing copied.

    To code that knows no better, it is the list of joined histories that it stands for.
    """

    def __init__(
        self,
        outputs: Sequence[list[int]],
        drafts: Sequence[list[int]] | None = None,
        rows_per_request: Sequence[int] | None = None,
    ) -> None:
        """With `rows_per_request`, row `i` of a request follows `i` drafts; else, all of them."""
        self.outputs, self.drafts = outputs, drafts if drafts and any(drafts) else None
        self.rows_per_request = rows_per_request

    @cached_property
    def requests(self) -> np.ndarray[Any, Any]:
        if self.rows_per_request is None:
            return np.arange(len(self.outputs))
        return np.repeat(np.arange(len(self.rows_per_request)), self.rows_per_request)

    @cached_property
    def depths(self) -> np.ndarray[Any, Any]:
        """How many drafts each row follows."""
        if self.drafts is None:
            return np.zeros_like(self.requests)
        if self.rows_per_request is None:
            return np.fromiter(map(len, self.drafts), np.int64, len(self.outputs))
        return np.arange(len(self.requests)) - np.searchsorted(self.requests, self.requests)

    @cached_property
    def _joined(self) -> list[list[int]]:
        return [
            self.outputs[request] + self.drafts[request][:depth]
            if self.drafts and depth
            else self.outputs[request]
            for request, depth in zip(self.requests.tolist(), self.depths.tolist(), strict=True)
        ]

    def __len__(self) -> int:
        return len(self.requests)

    @overload
    def __getitem__(self, index: int) -> list[int]: ...
    @overload
    def __getitem__(self, index: slice) -> list[list[int]]: ...
    def __getitem__(self, index: int | slice) -> list[int] | list[list[int]]:
        return self._joined[index]

    def __eq__(self, other: object) -> bool:
        return self._joined == other
