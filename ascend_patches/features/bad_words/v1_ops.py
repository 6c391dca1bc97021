"""Bad words for histories that live in Python lists: matched on the host, banned in one write."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch

from ascend_patches.device.tensors import check_logits, fill_cells
from ascend_patches.features.history.rows import HostRows
from ascend_patches.features.history.watched_output import WatchedOutput
from ascend_patches.patching import kept

Words = list[list[int]]


class WordIndex:
    """A request's words, by the token that a history must end with."""

    def __init__(self, words: Words) -> None:
        self.words = [list(word) for word in words]
        self.always = [word[0] for word in words if len(word) == 1]
        self.longest = max(map(len, words), default=1)
        self.after: dict[int, list[tuple[list[int], int]]] = defaultdict(list)
        for word in self.words:
            if len(word) > 1:
                self.after[word[-2]].append((word[:-1], word[-1]))

    def banned(self, tail: list[int]) -> list[int]:
        candidates = self.after.get(tail[-1]) if tail else None
        if not candidates:
            return self.always
        return self.always + [last for prefix, last in candidates if tail[-len(prefix) :] == prefix]


def apply(
    logits: torch.Tensor,
    words: Mapping[int, Words | WordIndex],
    rows: HostRows,
    first_token: int = 0,
) -> None:
    """`words` goes by request. Column 0 of `logits` is the token `first_token`."""
    check_logits(logits, len(rows))
    indexes = _indexes(words, rows)
    tokens: list[int] = []
    per_row = [0] * len(rows)
    for row, (request, depth) in enumerate(
        zip(rows.requests.tolist(), rows.depths.tolist(), strict=True)
    ):
        if index := indexes.get(request):
            tail = rows.outputs[request][-index.longest :]
            banned = index.banned(tail + rows.drafts[request][:depth] if rows.drafts else tail)
            tokens += banned
            per_row[row] = len(banned)
    columns = np.array(tokens, np.int64) - first_token
    ours = (columns >= 0) & (columns < logits.shape[1])
    if ours.any():
        its_rows = np.repeat(np.arange(len(rows)), per_row)
        fill_cells(logits, its_rows[ours], columns[ours], -torch.inf)


def _indexes(words: Mapping[int, Words | WordIndex], rows: HostRows) -> dict[int, WordIndex]:
    """A request that we watch keeps its index. For any other, it is made anew at each step."""
    indexes, made = {}, dict[int, WordIndex]()
    for request, its in words.items():
        output = rows.outputs[request] if request < len(rows.outputs) else None
        if isinstance(its, WordIndex):
            indexes[request] = its
        elif isinstance(output, WatchedOutput):
            index = kept.find(output, WordIndex)
            if index is None or index.words != its:
                index = kept.put(output, WordIndex(its))
            indexes[request] = index
        else:
            indexes[request] = made[id(its)] = made.get(id(its)) or WordIndex(its)
    return indexes
