"""Bans stop tokens, with no wait for the device."""

from collections.abc import Iterator, Mapping, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ascend_patches.device.tensors import fill_cells, upload


class LastResort(set[int]):
    """Stop ids that stay possible if nothing else is, as when a grammar has finished."""


def stops_of(params: Any) -> Set[int]:
    stops: set[int] = params.all_stop_token_ids
    return stops if params.structured_outputs is None else LastResort(stops)


def drop_strays(params: Any, vocab: int) -> None:
    """An id past the end of its row is a token of the next request."""
    if params is not None and params.min_tokens:
        stops = params.all_stop_token_ids
        stops -= {token for token in stops if not 0 <= token < vocab}


def ban(logits: Tensor, stops: Mapping[int, Set[int]]) -> None:
    """Set each listed row's stop tokens to -inf."""
    cells = [(row, token) for row in sorted(stops) for token in stops[row]]
    if not cells:
        return
    rows, columns = np.array(cells).T
    guard: AbstractContextManager[None] = nullcontext()
    if yielding := [row for row, tokens in stops.items() if isinstance(tokens, LastResort)]:
        first, end = min(yielding), max(yielding) + 1
        chosen = upload(np.isin(np.arange(first, end), yielding), logits.device)
        guard = undone_if_stuck(logits[first:end], chosen)
    with guard:
        fill_cells(logits, rows, columns, -torch.inf)


@contextmanager
def undone_if_stuck(logits: Tensor, chosen: Tensor) -> Iterator[None]:
    """Undo the block's bans in each chosen row that they leave with no token."""
    before = logits.clone()
    yield
    # vllm-ascend 0.23 bans with the lowest float.
    stuck = chosen & (logits.amax(dim=1) <= torch.finfo(logits.dtype).min)
    logits.copy_(torch.where(stuck[:, None], before, logits))
