"""Tables of logprobs: column 0 is the sampled token, and the rest are the best or the chosen."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ascend_patches.device.tensors import get_columns, upload


def chosen_table(
    chosen: Mapping[int, Sequence[int]], requests: int, width: int, device: torch.device
) -> Tensor:
    """Each request's chosen ids from column 1 on, and -1 wherever the table keeps its own."""
    table = np.full((requests, 1 + width), -1, np.int32)
    for request, ids in chosen.items():
        table[request, 1 : 1 + len(ids)] = ids
    return upload(table, device)


def with_chosen(scores: Tensor, ids: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ids and their scores. Every request has equally many rows."""
    by_request = ids.view(len(table), -1, ids.shape[1])
    ids = torch.where(table[:, None] >= 0, table[:, None], by_request).view_as(ids)
    return ids, get_columns(scores, ids.long())


def of_best(scores: Tensor, count: int, sampled: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return ids, scores and the sampled token's rank, which counts from 1."""
    ids = sampled.long().view(-1, 1)
    if count:
        ids = torch.cat((ids, scores.topk(count).indices), dim=1)
    picked = get_columns(scores, ids)
    return ids.int(), picked, (scores >= picked[:, :1]).sum(dim=1, dtype=torch.float32).int()
