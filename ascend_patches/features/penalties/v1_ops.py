"""Penalties for histories that live in Python lists. A step's cost follows its new tokens."""

import functools
from typing import NamedTuple, cast

import numpy as np
import torch

from ascend_patches.device import backend
from ascend_patches.device.tensors import check_logits, flat_view, penalise, put, upload
from ascend_patches.features.history.plain_outputs import PlainOutputs
from ascend_patches.features.history.rows import HostRows
from ascend_patches.features.history.watched_output import WatchedOutput
from ascend_patches.features.penalties.v1_tallies import Array, TokenTallies, flatten

OPERATION = "v1_penalties"
_KERNELS = f"{__package__}.kernels.v1_step"
Strengths = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
# The torch back end cuts lists into pieces this long, so that no row is padded to the longest.
_PIECE = 128

_tallies_for = functools.lru_cache(maxsize=4)(TokenTallies)
_plain = PlainOutputs()


class _Step(NamedTuple):
    table: torch.Tensor
    plan: torch.Tensor  # for each row: its request, slot and list's length, then its drafts
    lengths: Array
    longest: int
    strengths: Strengths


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
    requests = rows.requests
    check_logits(logits, len(requests))
    if not len(requests):
        return
    if set(map(type, rows.outputs)) == {WatchedOutput}:
        outputs = cast(list[WatchedOutput], rows.outputs)
    else:
        outputs = _plain.watch(rows.outputs, prompts)
    tallies = _tallies_for(logits.device, first_token, logits.shape[1])
    drafts = flatten(rows.drafts[: len(outputs)]) if rows.drafts else None
    slots, lengths = tallies.catch_up(outputs, drafts)
    plan = np.empty((len(requests), 3 + (drafts[0].max() if drafts else 0)), np.int32)
    plan[:, 0], plan[:, 1], plan[:, 2] = requests, slots[requests], lengths[requests]
    if drafts:
        plan[:, 3:] = _drafts_by_row(rows, *drafts, tallies)
    # One copy carries the whole step.
    parts = (plan.ravel(), *tallies.take_changes())
    packed = upload(np.concatenate(parts, dtype=np.int32), logits.device)
    on_device, cells, values = packed.split_with_sizes([len(part) for part in parts])
    table = tallies.mirror(cells, values)
    step = _Step(table, on_device, plan[:, 2], int(plan[:, 2].max()), strengths)
    if step.longest:
        preferred = _with_triton if logits.stride(1) == 1 else _with_torch
        backend.run(OPERATION, preferred, _with_torch, logits, step)


def warm(device: torch.device) -> None:
    """Compile for the fp32 logits that V1 always has."""
    ones = torch.ones(1, dtype=torch.float32, device=device)
    apply(ones.new_ones((1, 1)), HostRows([WatchedOutput([0], (), True)]), ones, (ones, ones, ones))


def _drafts_by_row(rows: HostRows, counts: Array, tokens: Array, tallies: TokenTallies) -> Array:
    """Give the columns of the drafts that a row follows, and -1 for the rest."""
    nth = np.arange(counts.max())
    by_request = np.full((len(counts), len(nth)), -1)
    by_request[nth < counts[:, None]] = (tokens - tallies.first).clip(-1, tallies.vocab)
    return np.where(nth < rows.depths[:, None], by_request[rows.requests], -1)


def _with_triton(logits: torch.Tensor, step: _Step) -> None:
    strengths = [strength.contiguous() for strength in step.strengths]
    backend.kernels(_KERNELS).apply(logits, step.table, step.plan, step.longest, strengths)


def _with_torch(logits: torch.Tensor, step: _Step) -> None:
    pieces = (step.lengths + _PIECE - 1) // _PIECE
    rows = np.arange(len(pieces)).repeat(pieces)
    starts = (np.arange(len(rows)) - (pieces.cumsum() - pieces)[rows]) * _PIECE
    row, start = upload(np.array((rows, starts)), logits.device)[:, :, None]
    request, slot, length, *drafts = step.plan.view(len(pieces), -1).long()[row[:, 0]].split(1, 1)
    places = start + torch.arange(_PIECE, device=logits.device)
    # Lanes past a list's end repeat its first entry, and so write the same value.
    places = torch.where(places < length, places, start)
    tokens, stored = step.table[slot, 0, places].long(), step.table[slot, 1, places].float()
    counts = stored.clamp(min=0)
    for draft in drafts:
        counts += (tokens == draft).float()
    strengths = (strength.float()[request] for strength in step.strengths)
    flat, cells = flat_view(logits), row * logits.stride(0) + tokens * logits.stride(1)
    after = penalise(flat[cells], counts, stored + counts >= 0, *strengths)
    put(flat, cells.flatten(), after.flatten())
