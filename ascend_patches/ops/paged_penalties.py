"""Penalties for histories that live in Python lists. A step's cost follows its new tokens."""

import functools
from itertools import chain
from typing import cast

import numpy as np
import torch

from ascend_patches import runtime
from ascend_patches.ops import backend
from ascend_patches.ops.host_rows import HostRows
from ascend_patches.ops.plain_outputs import PlainOutputs
from ascend_patches.ops.tensors import check_logits, penalise, upload
from ascend_patches.ops.token_pages import Array, TokenPages
from ascend_patches.ops.watched_output import WatchedOutput

OPERATION = "paged_penalties"
Strengths = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

_pool_for = functools.lru_cache(maxsize=4)(TokenPages)
_plain = PlainOutputs()


def apply(
    logits: torch.Tensor,
    rows: HostRows,
    prompts: torch.Tensor,
    strengths: Strengths,
    first_token: int = 0,
) -> None:
    """`prompts` and the repetition, frequency and presence `strengths` go by request, not row.

    Column 0 of `logits` is the token `first_token`.
    """
    check_logits(logits, len(rows))
    if not len(rows):
        return
    if set(map(type, rows.outputs)) == {WatchedOutput}:
        outputs = cast(list[WatchedOutput], rows.outputs)
    else:
        outputs = _plain.watch(rows.outputs, prompts)
    size = runtime.profile.tiling.gather
    pool = _pool_for(logits.device, first_token, first_token + logits.shape[1], size)
    cells, values, lengths, pages = pool.catch_up(outputs, rows.drafts)
    work, drafts = _plan(rows, lengths, pages, size), _drafts_by_row(rows, pool)
    # One copy carries the whole step.
    parts = (work.ravel(), drafts.ravel(), cells, values)
    packed = upload(np.concatenate(parts, dtype=np.int32, casting="unsafe"), logits.device)
    work_t, drafts_t, cells_t, values_t = packed.split_with_sizes([len(part) for part in parts])
    table = pool.on_device(cells_t, values_t)
    if work.size:
        preferred = _with_triton if logits.stride(1) == 1 else _with_torch
        backend.run(
            OPERATION, preferred, _with_torch,
            logits, table, work_t.view(work.shape), drafts_t.view(drafts.shape), strengths,
        )  # fmt: skip


def warm(device: torch.device) -> None:
    """Compile for the fp32 logits that V1 always has."""
    ones = torch.ones(1, dtype=torch.float32, device=device)
    apply(ones.new_ones((1, 1)), HostRows([WatchedOutput([0], (), True)]), ones, (ones, ones, ones))


def _plan(rows: HostRows, lengths: list[int], pages: list[list[int]], size: int) -> Array:
    """List the row, request, page and fill of every page that a row must visit."""
    held = np.fromiter(map(len, pages), np.int64, len(pages))
    all_pages = np.fromiter(chain.from_iterable(pages), np.int64)
    length = np.array(lengths)
    needed = ((length + size - 1) // size)[rows.requests]
    row = np.repeat(np.arange(len(needed)), needed)
    request = rows.requests[row]
    nth = np.arange(len(row)) - (needed.cumsum() - needed)[row]
    page = all_pages[(held.cumsum() - held)[request] + nth]
    return np.array((row, request, page, np.minimum(length[request] - nth * size, size)))


def _drafts_by_row(rows: HostRows, pool: TokenPages) -> Array:
    """Pad with -1, which also stands for a draft outside this rank's vocabulary."""
    if rows.drafts is None:
        return np.full((len(rows), 1), -1)
    counts = np.fromiter(map(len, rows.drafts), np.int64, len(rows.drafts))
    tokens = np.fromiter(chain.from_iterable(rows.drafts), np.int64)
    tokens = np.where((tokens >= pool.low) & (tokens < pool.high), tokens - pool.low, -1)
    nth = np.arange(counts.max())
    places = (counts.cumsum() - counts)[rows.requests, None] + nth
    followed = nth < np.minimum(rows.depths, counts[rows.requests])[:, None]
    return np.where(followed, tokens.take(places, mode="clip"), -1)


def _with_triton(
    logits: torch.Tensor,
    table: torch.Tensor,
    work: torch.Tensor,
    drafts: torch.Tensor,
    strengths: Strengths,
) -> None:
    contiguous = tuple(strength.contiguous() for strength in strengths)
    backend.kernels("paged_penalties").apply(logits, table, work, drafts, contiguous)


def _with_torch(
    logits: torch.Tensor,
    table: torch.Tensor,
    work: torch.Tensor,
    drafts: torch.Tensor,
    strengths: Strengths,
) -> None:
    row, request, page, fill = work.long()
    entries = table.index_select(0, page)
    # Lanes past a page's fill repeat its first entry, and so write the same value.
    filled = torch.arange(table.shape[2], device=logits.device) < fill[:, None]
    tokens, stored = torch.where(filled[:, None], entries, entries[..., :1]).unbind(1)
    counts = stored.float().clamp(min=0)
    for draft in drafts.index_select(0, row).unbind(1):
        counts += (tokens == draft[:, None]).float()
    cells = (row[:, None], tokens.long())
    by_item = (strength.float().index_select(0, request)[:, None] for strength in strengths)
    seen = stored.float() + counts >= 0
    logits.index_put_(cells, penalise(logits[cells], counts, seen, *by_item))
