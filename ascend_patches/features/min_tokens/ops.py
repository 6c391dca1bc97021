"""Bans stop tokens, with no wait for the device."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ascend_patches.device.tensors import fill_cells, upload


class Stops(set[int]):
    """A request's stop ids. With a grammar, they stay possible if nothing else is."""

    def __init__(self, params: Any) -> None:
        super().__init__(params.all_stop_token_ids)
        self.ids = np.fromiter(self, np.int64, len(self))
        self.are_last_resort = params.structured_outputs is not None


def drop_strays(params: Any, vocab: int) -> None:
    """An id past the end of its row is a token of the next request."""
    if params is not None and params.min_tokens:
        stops = params.all_stop_token_ids
        stops -= {token for token in stops if not 0 <= token < vocab}


def ban(logits: Tensor, stops: Mapping[int, Stops]) -> None:
    """Set each listed row's stop tokens to -inf."""
    if rows := sorted(row for row in stops if stops[row]):
        ids = [stops[row].ids for row in rows]
        with sparing_last_resorts(logits, stops):
            fill_cells(
                logits, np.repeat(rows, list(map(len, ids))), np.concatenate(ids), -torch.inf
            )


def sparing_last_resorts(
    logits: Tensor, stops: Mapping[int, Stops]
) -> AbstractContextManager[None]:
    rows = np.array([row for row, each in stops.items() if each.are_last_resort])
    if not len(rows):
        return nullcontext()
    first, end = rows.min(), rows.max() + 1
    chosen = np.zeros(end - first, bool)
    chosen[rows - first] = True
    return undone_if_stuck(logits[first:end], upload(chosen, logits.device))


@contextmanager
def undone_if_stuck(logits: Tensor, chosen: Tensor) -> Iterator[None]:
    """Undo the block's bans in each chosen row that they leave with no token."""
    before = logits.clone()
    yield
    # vllm-ascend 0.23 bans with the lowest float.
    stuck = chosen & (logits.amax(dim=1) <= torch.finfo(logits.dtype).min)
    logits.copy_(torch.where(stuck[:, None], before, logits))
