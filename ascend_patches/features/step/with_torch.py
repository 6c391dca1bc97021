"""The torch back end. It cannot branch by row, so the host sorts the rows into kinds."""

import math
from collections.abc import Callable
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from ascend_patches.core import runtime
from ascend_patches.device.tensors import get_columns, upload_all
from ascend_patches.features.filters.ops import keep_top
from ascend_patches.features.step import torch_draws
from ascend_patches.features.step.columns import GREEDY_BELOW
from ascend_patches.features.step.options import Array, Options
from ascend_patches.features.step.rows import Logprobs, Release, Rows, as_type, is_processed
from ascend_patches.features.step.torch_draws import BLOCK, CANDIDATES

# Gives so many random numbers, from 0 to `MOST`, on the device or on the host.
Uniforms = Callable[[int], Tensor | Array]
# Further under 1 than a running sum's last rounding.
MOST = 1 - 2.0**-21
# All of a row's tries are outside its nucleus at most this often.
_MISS, _MOST_TRIES = 1e-9, 31
_LEAST_TOP_P = 1 - _MISS ** (1 / _MOST_TRIES)


class _Kind(IntEnum):
    BEST = 0  # a small top-k
    GREEDY = 1
    NUCLEUS = 2  # top-p, with no top-k
    ALL = 3
    SORTED = 4  # what is left, and the rows whose filtered logits are needed
    SEEDED = 5


class TorchRows(Rows):
    block = BLOCK

    def __init__(
        self, logits: Tensor, edited: Tensor, token_type: torch.dtype, uniforms: Uniforms,
        options: Options, seeded: Array | None, scored: Array | bool,
    ) -> None:  # fmt: skip
        self.logits, self._edited, self._token_type = logits, edited, token_type
        self.options, self.seeded, self.scored = lambda: options, seeded, scored
        self._uniforms, self.bests = uniforms, []

    def draw(self, release: Release | None, mode: str) -> Tensor:
        options, (count, vocab) = self.options(), self.logits.shape
        kinds = self._kinds = self._kinds_of(options, mode)
        order = self._order = kinds.argsort(kind="stable")
        options, ends = options.of_rows(order), np.bincount(kinds, minlength=len(_Kind)).cumsum()
        spans = {kind: slice(ends[kind - 1] if kind else 0, ends[kind]) for kind in _Kind}
        spans = {kind: span for kind, span in spans.items() if span.stop > span.start}
        nucleus = spans.get(_Kind.NUCLEUS)
        tries = _tries_for(options.top_p[nucleus].min()) if nucleus else 1
        has_noise = not spans.keys() <= {_Kind.GREEDY, _Kind.SEEDED}
        noise = self._uniforms(2 * count * tries) if has_noise else np.zeros(2 * count, np.float32)
        temperature = np.where(options.temperature < GREEDY_BELOW, 1, options.temperature)
        with np.errstate(divide="ignore"):
            margin = temperature * np.log(options.min_p)
        numbers = np.arange(max(count, vocab // BLOCK + 1, BLOCK))
        floats, ints, self._numbers, *sent = upload_all(
            self.logits.device,
            np.stack([1 / temperature, options.top_p, margin], dtype=np.float32)[..., None],
            np.stack([order, order.argsort(), options.top_k - 1], dtype=np.int64),
            numbers,
            *([noise] if isinstance(noise, np.ndarray) else []),
        )
        self._noise = (sent[0] if sent else torch.as_tensor(noise)).view(2, count, -1, 1)
        self._floats, self._rows, self._last_ranks, self._host = floats, ints[0], ints[2], options
        self._back = ints[1] if len(spans) > 1 else None
        edited = self._edited if self._back is None else self._edited.index_select(0, ints[0])
        self._ordered, self._processed = _without_nan(edited), []
        parts = [self._draw(kind, span, release, mode) for kind, span in spans.items()]
        self._long = self._in_place(parts)
        return as_type(self._long[:, 0], self._token_type)

    def score(self, tokens: Tensor, count: int, mode: str) -> Logprobs:
        rows = back = None
        if isinstance(self.scored, np.ndarray):
            places = np.zeros(len(tokens), np.int64)
            places[self.scored] = np.arange(len(self.scored))
            rows, back = upload_all(tokens.device, self.scored.astype(np.int64), places)
        if is_processed(mode):
            logits = _select(self._in_place(self._processed), rows)
        elif self._back is None and self._edited is self.logits:
            logits = _select(self._ordered, rows)
        else:
            logits = _without_nan(_select(self.logits, rows))
        is_normal = mode.endswith("logprobs")
        logits = logits.log_softmax(1, dtype=torch.float32) if is_normal else logits.float()
        ids, own = _select(tokens[:, None], rows), _select(self._long, rows)
        # A release leaves -1 after a rejected draft token.
        scores = get_columns(logits, own if self.seeded is None else own.clamp(min=0))
        ranks = (logits >= scores).sum(1, dtype=torch.float32).int()
        if count:
            values, best = logits.topk(count)
            ids, scores = (
                torch.cat([ids, as_type(best, ids.dtype)], 1),
                torch.cat([scores, values], 1),
            )
        return _select(ids, back), _select(scores, back), _select(ranks, back)

    def accept(self, drafts: Tensor, starts: Array, first_drafts: Array, places: int) -> Tensor:
        """The tokens by request, with -1 after its last. Its draft tokens are at `first_drafts`."""
        nth, counts = np.arange(places), np.diff(starts)[:, None] - 1
        unused = nth[:-1] >= counts
        rows, wanted, is_unused = upload_all(
            drafts.device,
            starts[:-1, None] + np.minimum(nth, counts),
            np.where(unused, 0, first_drafts[:, None] + nth[:-1]),
            unused,
        )
        drawn = as_type(self._long, torch.int32)[:, 0][rows]
        ends = (drawn[:, :-1] != drafts[wanted]) | is_unused
        drawn[:, 1:].masked_fill_(
            ends if places == 2 else ends.cumsum(1, dtype=torch.int32) > 0, -1
        )
        return drawn

    def inputs_of(self, row: int) -> tuple[Tensor, Tensor]:
        return self._edited[row], self._noise[:, int(self._order.argsort()[row]), 0, 0]

    def _kinds_of(self, options: Options, mode: str) -> Array:
        has_k, has_p = options.top_k < self.logits.shape[1], options.top_p < 1
        kinds = np.where(has_k, _Kind.BEST, np.where(has_p, _Kind.NUCLEUS, _Kind.ALL))
        is_sorted = np.where(has_k, 2 * options.top_k > CANDIDATES, options.top_p < _LEAST_TOP_P)
        if is_processed(mode):
            is_sorted[self.scored] |= (has_k | has_p)[self.scored]
        kinds[is_sorted] = _Kind.SORTED
        kinds[options.temperature < GREEDY_BELOW] = _Kind.GREEDY
        if self.seeded is not None:
            kinds[self.seeded] = _Kind.SEEDED
        return kinds

    def _draw(self, kind: _Kind, span: slice, release: Release | None, mode: str) -> Tensor:
        """Tokens `[rows, 1]`. In a processed mode, it keeps the rows that they were drawn from."""
        logits, (scale, top_p, margin) = self._ordered[span], self._floats[:, span]
        host, vocab, noise = self._host, logits.shape[1], self._noise[:, span]
        gap, top_k = margin if host.min_p[span].any() else None, host.top_k[span]
        if kind is _Kind.BEST:
            one_k = slice(top_k[0] - 1, top_k[0]) if top_k.min() == top_k.max() else None
            kth = one_k or self._last_ranks[span, None]
            tokens, best = torch_draws.from_the_best(logits, scale, kth, top_p, gap, noise[0, :, 0])
        elif kind is _Kind.GREEDY:
            tokens = logits.argmax(1, keepdim=True)
            best = get_columns(logits, tokens)
        else:
            logits = logits * scale
            if gap is not None:
                logits.masked_fill_(logits < logits.amax(1, keepdim=True) + gap * scale, -torch.inf)
            if kind >= _Kind.SORTED:
                k = self._last_ranks[span] + 1 if top_k.min() < vocab else None
                keep_top(logits, k, top_p[:, 0] if host.top_p[span].min() < 1 else None)
            if kind is _Kind.SEEDED and release:
                best = logits.amax(1, keepdim=True)
                tokens = release(logits.clone() if is_processed(mode) else logits, self._rows[span])
                tokens = as_type(tokens, torch.int64)[:, None]
            else:
                tokens, best = self._by_weight(logits, noise, top_p, kind is _Kind.NUCLEUS)
        if is_processed(mode):
            self._processed.append(logits)
        self.bests.append(best[:, 0])
        return tokens

    def _by_weight(
        self, logits: Tensor, noise: Tensor, top_p: Tensor, has_top_p: bool
    ) -> tuple[Tensor, Tensor]:
        """The second result is NaN for a row that has no token."""
        weights = logits.softmax(1)
        if spare := -weights.shape[1] % BLOCK:
            weights = torch.nn.functional.pad(weights, (0, spare))
        noise, blocks = noise if has_top_p else noise[:, :, :1], weights.unflatten(1, (-1, BLOCK))
        rows, first = (
            self._numbers[: len(logits), None].expand(-1, noise.shape[2]),
            blocks[:, 0, :1],
        )
        if has_top_p:
            tokens = torch_draws.from_the_nucleus(blocks, noise, rows, top_p, self._numbers)
        else:
            tokens = torch_draws.from_all(blocks, noise, rows)[0]
        return tokens, first.clone()

    def _in_place(self, parts: list[Tensor]) -> Tensor:
        return _select(torch.cat(parts) if len(parts) > 1 else parts[0], self._back)


def host_uniforms(count: int) -> Array:
    """The 310P's release draws its noise on the host too."""
    return torch.empty(count, dtype=torch.float32, device="cpu").uniform_(0, MOST).numpy()


def _select(tensor: Tensor, rows: Tensor | None) -> Tensor:
    return tensor if rows is None else tensor.index_select(0, rows)


def _without_nan(logits: Tensor) -> Tensor:
    """A copy with -inf for NaN, and a large number for +inf."""
    if runtime.profile.name == "310p":  # it has no such operator, and no infinity
        return logits.masked_fill(logits != logits, -torch.inf)
    return logits.nan_to_num(-torch.inf, min(torch.finfo(logits.dtype).max, 1e30), -torch.inf)


def _tries_for(top_p: float) -> int:
    """One less than a power of two, which is what a bisection covers."""
    needed = math.ceil(math.log(_MISS) / math.log(1 - top_p))
    return min((1 << needed.bit_length()) - 1, _MOST_TRIES)
