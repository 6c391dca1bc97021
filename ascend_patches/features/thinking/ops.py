"""Counts the tokens since thinking began, and forces its end once the budget is spent."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ascend_patches.device.tensors import fill_cells

# As in vLLM: it outweighs any logit and any ban, and is still finite after the temperature.
_FORCED = 1e9
_MANY = 100  # for fewer tokens, a call of numpy costs more than it saves


def _text(tokens: Sequence[int]) -> str:
    """One character a token, so that `str` does the searching. A placeholder is -1."""
    if len(tokens) < _MANY:
        return "".join([chr(token + 1) for token in tokens])
    codes = np.frombuffer(array("i", tokens), np.int32) + 1
    return codes.astype("<i4").tobytes().decode("utf-32-le", "surrogatepass")


class Markers:
    """The token sequences that open a thought, that we force to close it, and that close it."""

    def __init__(
        self, start: Sequence[int], forced: Sequence[int], own_ends: Iterable[Sequence[int]] = ()
    ) -> None:
        self.start, self.forced = _text(start), _text(forced)
        self.ends = {self.forced, *map(_text, own_ends)}
        self.longest = max(map(len, (self.start, *self.ends)))

    @classmethod
    def of(cls, config: Any) -> "Markers":
        """From vLLM's ReasoningConfig, and what `ends.note_own_ends` has left on it."""
        tag = getattr(config, "natural_reasoning_end_token_ids", None)  # from vLLM 0.28
        own_ends = filter(None, [tag, *getattr(config, "_ascend_ends", ())])
        return cls(config.reasoning_start_token_ids, config.reasoning_end_token_ids, own_ends)


class _Progress(NamedTuple):
    tail: str  # enough to find a marker that the next tokens complete
    spent: int | None  # None outside a thought

    def after(self, tokens: Sequence[int], markers: Markers) -> "_Progress":
        text = self.tail + _text(tokens)
        start, end = text.rfind(markers.start), max(map(text.rfind, markers.ends))
        spent: int | None
        if start > end:
            spent = len(text) - start - len(markers.start)
        else:
            spent = None if end >= 0 or self.spent is None else self.spent + len(tokens)
        return _Progress(text[-markers.longest :], spent)


class Budget:
    """One request's. It reads each token of `output` once, as the list grows."""

    def __init__(
        self, limit: int, prompt: Sequence[int], output: list[int], markers: Markers
    ) -> None:
        self._limit, self._output, self._markers = limit, output, markers
        self._read, self._progress = 0, _Progress("", None).after(prompt, markers)

    def due_after(self, drafts: Sequence[int]) -> int | None:
        """The token that must follow the output and these draft tokens, if one must."""
        if settled := list(takewhile((-1).__lt__, self._output[self._read :])):
            self._progress = self._progress.after(settled, self._markers)
            self._read += len(settled)
        tail, spent = self._progress
        if unsettled := [*self._output[self._read :], *drafts]:
            tail, spent = self._progress.after(unsettled, self._markers)
        if spent is None or spent < self._limit:
            return None
        end = self._markers.forced
        said = max(count for count in range(len(end)) if tail.endswith(end[:count]))
        return ord(end[said]) - 1


def force(logits: Tensor, tokens: Mapping[int, int | None]) -> None:
    """Make each listed row say its token."""
    if cells := sorted(cell for cell in tokens.items() if cell[1] is not None):
        rows, columns = np.array(cells).T
        fill_cells(logits, rows, columns, _FORCED)
