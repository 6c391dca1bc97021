"""The torch back end cannot branch by row, so the host sorts the rows into kinds."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_patches.device.tensors import upload_all
from ascend_patches.features.step.columns import GREEDY_BELOW
from ascend_patches.features.step.options import Array, Options

# How many of a row's best tokens a small top-k is drawn from. Half of that is left for ties.
CANDIDATES = 256
BLOCK = 128
# All of a row's tries are outside its nucleus at most this often.
_MISS, _MOST_TRIES = 1e-9, 32
_LEAST_TOP_P = 1 - _MISS ** (1 / _MOST_TRIES)
# A small top-k; greedy; top-p alone; no filter; and what is left, with the rows whose filtered
# logits are needed. The seeded rows end that last group.
BEST, GREEDY, NUCLEUS, ALL, SORTED, _SEEDED = range(6)


class Group(NamedTuple):
    """The rows of one kind. Their options are `[rows, 1]`."""

    kind: int
    own: int  # how many of them are ours to draw
    noise: tuple[Any, ...]  # the shape, strides and offset of their random numbers
    scale: Tensor
    top_k: Any  # or an int that all have, or None if none has one
    top_p: Tensor
    margin: Tensor | None
    is_scaled: bool
    has_top_p: bool
    # For a draw by weight: each try's row, the numbers of the blocks and the lanes, and 0.
    by_try: Any = None
    blocks: Any = None
    lanes: Any = None
    zero: Any = None


class Groups:
    def __init__(
        self, device: torch.device, vocab: int, is_processed: bool, seeded: Array | None,
        scored: Array | bool, *columns: Array,
    ) -> None:  # fmt: skip
        options, count = Options(*columns), len(columns[0])
        kinds = _kinds_of(options, vocab, is_processed and scored, seeded)
        order, sizes = kinds.argsort(kind="stable"), np.bincount(kinds, minlength=6).tolist()
        self.places, (temperature, top_k, top_p, min_p) = order.argsort(), options.of_rows(order)
        temperature[temperature < GREEDY_BELOW] = 1
        margin = temperature * np.log(min_p, where=min_p > 0, out=np.full(count, -np.inf))
        asking = scored if isinstance(scored, np.ndarray) else order[:0]
        floats, ints, numbers, *self.scored = upload_all(
            device,
            np.array([1 / temperature, top_p, margin, 0 * top_p], np.float32)[..., None],
            np.array([order, self.places, top_k], np.int64),
            np.arange(max(count, vocab // BLOCK + 1, BLOCK)),
            *([asking, asking[:-1].searchsorted(np.arange(count))] if len(asking) else []),
        )
        self.seeded = None if seeded is None else ints[0, count - len(seeded) :]
        is_mixed = (kinds[1:] < kinds[:-1]).any()
        self.order: Tensor | None = ints[0] if is_mixed else None
        self.back: Tensor | None = ints[1] if is_mixed else None
        most = _tries_for(top_p[sum(sizes[:NUCLEUS]) :][: sizes[NUCLEUS]].min(initial=1))
        self.noise = (2, count, most)
        self.has_noise = sizes[GREEDY] + sizes[_SEEDED] < count
        self.sizes: list[int] = []
        self.each: list[Group] = []
        for kind, own in enumerate(sizes[:_SEEDED]):
            if not (size := own + sizes[_SEEDED] * (kind == SORTED)):
                continue
            span = slice(start := sum(self.sizes), start + size)
            scale, p, gap, zero = floats[:, span].unbind()
            ks = set(top_k[span].tolist())
            k = int(min(ks)) if kind == BEST and len(ks) == 1 else ints[2, span, None]
            noise: tuple[Any, ...] = ((own, 1), (most, 1))
            by_weight: tuple[Tensor, ...] = ()
            if kind >= NUCLEUS and own:
                tries = most if kind == NUCLEUS else 1
                noise = ((2, own, tries, 1), (count * most, most, 1, 1))
                by_try = numbers[:own, None].expand(-1, tries)
                by_weight = (by_try, numbers[: -(-vocab // BLOCK)], numbers[:BLOCK], zero[0, 0])
            group = Group(
                kind, own, (*noise, start * most), scale, k if min(ks) < vocab else None, p,
                gap if min_p[span].any() else None, bool((temperature[span] != 1).any()),
                bool(top_p[span].min() < 1), *by_weight,
            )  # fmt: skip
            self.sizes.append(size)
            self.each.append(group)


def _kinds_of(options: Options, vocab: int, kept: Array | bool, seeded: Array | None) -> Array:
    has_k, has_p = options.top_k < vocab, options.top_p < 1
    has_filter, kinds = has_k | has_p, np.where(has_k, BEST, ALL - has_p)
    is_sorted = np.where(has_k, options.top_k > CANDIDATES // 2, options.top_p < _LEAST_TOP_P)
    is_sorted[kept] |= has_filter[kept]
    kinds[is_sorted] = SORTED
    kinds[options.temperature < GREEDY_BELOW] = GREEDY
    if seeded is not None:
        kinds[seeded] = _SEEDED
        is_nucleus = kinds == NUCLEUS
        # A few more rows in a sort that runs anyway cost less than the nucleus's calls.
        if is_nucleus.sum() <= 2 * has_filter[seeded].sum():
            kinds[is_nucleus] = SORTED
    return kinds


def _tries_for(top_p: float) -> int:
    """A power of two, which is what a bisection covers. One try stands for no top-p."""
    if top_p == 1:
        return 1
    needed = math.ceil(math.log(_MISS) / math.log(1 - float(top_p)))
    return min(max(1 << (needed - 1).bit_length(), 2), _MOST_TRIES)
