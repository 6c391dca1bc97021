"""Penalties for histories that live in Python lists. A step's cost follows its new tokens."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, cast
from weakref import WeakValueDictionary

import numpy as np
import torch

from ascend_patches.device import backend
from ascend_patches.device.tensors import check_logits, edit_columns, penalise, upload, upload_all
from ascend_patches.features.history.plain_outputs import PlainOutputs
from ascend_patches.features.history.rows import HostRows
from ascend_patches.features.history.watched_output import WatchedOutput
from ascend_patches.features.penalties.v1_index import Array
from ascend_patches.features.penalties.v1_tallies import TokenTallies, flatten
from ascend_patches.patching import kept

OPERATION = "v1_penalties"
_KERNELS = f"{__package__}.kernels.v1_step"
Strengths = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
# Bounds the torch back end's scratch memory, at about 40 MiB.
_LANES_AT_ONCE = 1 << 19


class _State:
    """What one batch keeps between steps."""

    def __init__(self) -> None:
        self._plain: PlainOutputs | None = None
        self._tallies = WeakValueDictionary[tuple[torch.device, int, int], TokenTallies]()

    def watched(self, rows: HostRows, prompts: torch.Tensor, edited: bool) -> list[WatchedOutput]:
        if not edited and set(map(type, rows.outputs)) == {WatchedOutput}:
            self._plain = None
            return cast(list[WatchedOutput], rows.outputs)
        self._plain = self._plain or PlainOutputs()
        return self._plain.watch(rows.outputs, prompts, edited)

    def tallies(self, device: torch.device, first: int, vocab: int) -> TokenTallies:
        key = (device, first, vocab)
        return self._tallies.get(key) or self._tallies.setdefault(key, TokenTallies(*key))


class _Step(NamedTuple):
    table: torch.Tensor
    plan: Array  # for each row: its request, its list's start and length, then its drafts
    sent: torch.Tensor | None  # the plan, if it is on the device
    strengths: Strengths


def apply(
    logits: torch.Tensor,
    rows: HostRows,
    prompts: torch.Tensor,
    strengths: Strengths,
    first_token: int = 0,
    owner: object = None,
    edited: bool = False,
) -> None:
    """`prompts` and the repetition, frequency and presence `strengths` go by request, not row.

    Column 0 of `logits` is the token `first_token`. What is kept between steps goes on `owner`,
    an object that lasts as long as the batch, or else on `prompts`. If someone has `edited` the
    prompts or the strengths, the prompts are read from the device, and not from the requests.
    """
    requests = rows.requests
    check_logits(logits, len(requests))
    if not len(requests):
        return
    state = kept.of(prompts if owner is None else owner, _State)
    outputs = state.watched(rows, prompts, edited)
    tallies = state.tallies(logits.device, first_token, logits.shape[1])
    drafts = flatten(rows.drafts[: len(outputs)]) if rows.drafts else None
    starts, lengths = tallies.catch_up(outputs, drafts)
    plan = np.empty((len(requests), 3 + (drafts[0].max() if drafts else 0)), np.int32)
    plan[:, 0], plan[:, 1], plan[:, 2] = requests, starts[requests], lengths[requests]
    if drafts:
        plan[:, 3:] = _drafts_by_row(rows, *drafts, tallies)
    # One copy carries the whole step.
    parts = (plan.ravel(), *tallies.table.take_changes())
    packed = upload(np.concatenate(parts, dtype=np.int32), logits.device)
    its_plan, places, values = packed.split_with_sizes([len(part) for part in parts])
    preferred = _with_triton if logits.stride(1) == 1 else _with_torch
    for first_cell, table in tallies.table.on_device(places, values):
        step = _Step(table, plan, its_plan, strengths)
        if not tallies.table.is_all_mirrored:
            step = _Step(table, _cut(plan, first_cell, table.shape[1]), None, strengths)
        if step.plan[:, 2].any():
            backend.run(OPERATION, preferred, _with_torch, logits, step)


def warm(device: torch.device) -> None:
    """Compile for the fp32 logits that V1 always has."""
    ones = torch.ones(1, dtype=torch.float32, device=device)
    apply(ones.new_ones((1, 1)), HostRows([WatchedOutput([0], (), True)]), ones, (ones, ones, ones))


def _cut(plan: Array, first_cell: int, size: int) -> Array:
    """Keep what lies in one part of the table. A list has a token once, so any cut is right."""
    start, end = (np.array((plan[:, 1], plan[:, 1] + plan[:, 2])) - first_cell).clip(0, size)
    cut = plan.copy()
    cut[:, 1], cut[:, 2] = start, end - start
    return cut


def _drafts_by_row(rows: HostRows, counts: Array, tokens: Array, tallies: TokenTallies) -> Array:
    """Give the columns of the drafts that a row follows, and -1 for the rest."""
    nth = np.arange(counts.max())
    by_request = np.full((len(counts), len(nth)), -1)
    by_request[nth < counts[:, None]] = (tokens - tallies.first).clip(-1, tallies.vocab)
    return np.where(nth < rows.depths[:, None], by_request[rows.requests], -1)


def _with_triton(logits: torch.Tensor, step: _Step) -> None:
    strengths = [strength.contiguous() for strength in step.strengths]
    plan = upload(step.plan.ravel(), logits.device) if step.sent is None else step.sent
    longest = int(step.plan[:, 2].max())
    backend.kernels(_KERNELS).apply(logits, step.table, plan, longest, strengths)


def _with_torch(logits: torch.Tensor, step: _Step) -> None:
    """An idle lane repeats its row's last entry, and so needs no mask."""
    for rows, longest in _runs_of_rows(step.plan[:, 2]):
        plan = step.plan[rows].T[..., None].copy()
        plan[2] += plan[1] - 1
        sent, lanes = upload_all(logits.device, plan, np.arange(longest, dtype=np.int32))
        request, start, last, *drafts = sent.unbind()
        cells = torch.minimum(start + lanes, last).view(-1)
        tokens, counts = step.table.index_select(1, cells).view(2, len(rows), -1).unbind()
        tokens, seen = tokens.clamp_(0, logits.shape[1] - 1), None
        if drafts:
            stored, counts = counts, counts.clamp(min=0)
            for draft in drafts:
                counts += tokens == draft
            seen = stored + counts >= 0
        is_all = np.array_equal(plan[0, :, 0], np.arange(len(step.strengths[0])))
        repetition, frequency, presence = (
            (each.unsqueeze(1) if is_all else each[request]).float() for each in step.strengths
        )
        edit = partial(
            penalise, counts=counts, seen=seen, repetition=repetition, frequency=frequency,
            presence=presence,
        )  # fmt: skip
        edit_columns(logits, rows, tokens, edit)


def _runs_of_rows(lengths: Array) -> Iterator[tuple[Array, int]]:
    """The rows that have a list. Each is padded to its run's longest, so that run is short."""
    (rows,) = lengths.nonzero()
    while len(rows):
        longest = np.maximum.accumulate(lengths[rows])
        lanes = longest * np.arange(1, len(rows) + 1)
        count = max(int(lanes.searchsorted(_LANES_AT_ONCE, "right")), 1)
        yield rows[:count], int(longest[count - 1])
        rows = rows[count:]
