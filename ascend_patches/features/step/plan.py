"""Groups a batch's rows on the host, which knows their options and so never asks the device."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_patches.device.tensors import upload
from ascend_patches.features.step import costs
from ascend_patches.features.step.columns import KERNEL_WIDTH, TOP_K, TOP_P

Array = np.ndarray[Any, Any]

GREEDY_BELOW = 1e-5
MAX_TOP_K = 1024
# Top-p alone tries tokens until one is inside. All of the tries miss at most this often.
_MISS = 1e-9
_MAX_TRIES = 63
MIN_TOP_P = 1 - _MISS ** (1 / _MAX_TRIES)


class Options(NamedTuple):
    """One entry a row. A `top_k` of the vocabulary's size is no limit."""

    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array
    seeded: Array

    def of_rows(self, rows: Array) -> "Options":
        return Options(*(option[rows] for option in self))


@dataclass(frozen=True)
class Group:
    """The torch back end's forms of the table are kept, since each would cost a launch a step."""

    table: Tensor  # [rows, columns]; see columns.py
    size: int  # candidates a row for a narrow group, tries for a wide one
    has_min_p: bool = False

    @cached_property
    def columns(self) -> tuple[Tensor, ...]:
        return tuple(self.table.split(1, 1))

    @cached_property
    def place_of_kth(self) -> Tensor:
        return (self.size - self.columns[TOP_K]).long()

    @cached_property
    def mass_to_drop(self) -> Tensor:
        return 1 - self.columns[TOP_P]


@dataclass(frozen=True)
class Plan:
    """Each kind of row is drawn by itself. `order` then picks from their tokens, end to end."""

    rows: int
    options: Options
    narrow: Group | None = None  # rows with a top-k; it covers every row, which spares a copy
    wide: Group | None = None  # rows without
    # These are for a batch of several kinds.
    wide_rows: Tensor | None = None
    greedy_rows: Tensor | None = None
    left_rows: Tensor | None = None  # left to the release's own draw
    left: Array | None = None  # the same, on the host
    order: Tensor | None = None

    @property
    def uniforms(self) -> int:
        """How many random numbers a step takes, on any back end."""
        wide = 2 * self.wide.table.shape[0] * self.wide.size if self.wide else 0
        return wide + (self.rows if self.narrow else 0)


def width_for(top_k: int, vocab: int) -> int:
    """Leave room for the tokens that tie with the k-th, as bf16 logits often do."""
    return min(top_k + top_k // 2 + 16, vocab)


def make(options: Options, vocab: int, device: torch.device, logprobs: str = "") -> Plan | None:
    """Return None for a batch that the release's own step serves as fast.

    `logprobs` is vLLM's mode, if some request wants them.
    """
    temperature, top_k, top_p, _, seeded = options
    greedy, has_k = temperature < GREEDY_BELOW, top_k < vocab
    # Processed logprobs need the mass of the whole nucleus, which a draw by tries never learns.
    is_processed = logprobs.startswith("processed")
    least_p = 1 if is_processed else MIN_TOP_P
    left = ~greedy & (seeded | np.where(has_k, top_k > MAX_TOP_K, top_p < least_p))
    narrow, wide = ~(greedy | left) & has_k, ~(greedy | left | has_k)
    rows, served, has_p = len(left), int(np.count_nonzero(~left)), top_p < 1
    is_uniform = narrow.all() or wide.all() or greedy.all()
    limits, any_narrow, any_wide = np.where(narrow, top_k, 1), narrow.any(), wide.any()
    width, wide_p = width_for(int(limits.max()), vocab), any_wide and (wide & has_p).any()
    kinds_of_rows = (any_narrow, width > KERNEL_WIDTH, any_wide, wide_p, not is_uniform)
    needs = (*kinds_of_rows, bool(logprobs), is_processed)
    sorts = bool((has_k | has_p).any())
    if 2 * served < rows or not costs.is_worth_it(
        costs.Parts(*map(int, needs)), served, vocab, sorts, served < rows
    ):
        return None
    narrow_group = wide_group = None
    if any_narrow:
        narrow_group = group_of(options._replace(top_k=limits), width, device)
    if any_wide:
        wide_group = group_of(options.of_rows(wide), _tries_for(top_p[wide].min()), device)
    if is_uniform:
        return Plan(rows, options, narrow_group, wide_group)
    kinds = [np.flatnonzero(kind) for kind in (wide, greedy, left)]
    order, apart = np.arange(rows), np.concatenate(kinds)
    order[apart] = np.arange(len(apart)) + (rows if narrow_group else 0)
    parts = upload(np.concatenate([apart, order]), device).split([*map(len, kinds), rows])
    wide_rows, greedy_rows, left_rows, on_device = (part if len(part) else None for part in parts)
    return Plan(
        rows, options, narrow_group, wide_group,
        wide_rows, greedy_rows, left_rows, kinds[-1], on_device,
    )  # fmt: skip


def group_of(options: Options, size: int, device: torch.device) -> Group:
    temperature = np.maximum(options.temperature, GREEDY_BELOW)
    with np.errstate(divide="ignore"):
        margin = temperature * np.log(options.min_p)
    table = np.stack([1 / temperature, options.top_k, options.top_p, margin], 1, dtype=np.float32)
    return Group(upload(table, device), size, bool(options.min_p.any()))


def _tries_for(top_p: float) -> int:
    """One less than a power of two, which is what a binary search covers."""
    if top_p >= 1:
        return 1
    needed = math.ceil(math.log(_MISS) / math.log(1 - top_p))
    return min((1 << needed.bit_length()) - 1, _MAX_TRIES)
