"""Bad words for histories that live in Python lists: matched on the host, banned in one write."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch

from ascend_patches.device.tensors import check_logits, flat_view, put, upload
from ascend_patches.features.history.rows import HostRows

Words = list[list[int]]


class _Index:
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


# By the id of the words, which vLLM keeps for as long as their request.
_indexes: dict[int, _Index] = {}


def apply(
    logits: torch.Tensor, words: Mapping[int, Words], rows: HostRows, first_token: int = 0
) -> None:
    """`words` goes by request. Column 0 of `logits` is the token `first_token`."""
    check_logits(logits, len(rows))
    indexes = _index(words)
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
        starts = np.repeat(np.arange(len(rows)) * logits.stride(0), per_row)
        cells = upload((starts + columns * logits.stride(1))[ours], logits.device)
        put(flat_view(logits), cells, logits.new_full(cells.shape, -torch.inf))


def _index(words: Mapping[int, Words]) -> dict[int, _Index]:
    global _indexes
    by_request, kept = {}, {}
    for request, its_words in words.items():
        index = _indexes.get(id(its_words))
        if index is None or index.words != its_words:
            index = _Index(its_words)
        by_request[request] = kept[id(its_words)] = index
    _indexes = kept
    return by_request
