"""The torch back end."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ascend_patches.core import runtime
from ascend_patches.device.tensors import get_columns, upload, upload_all
from ascend_patches.features.filters.ops import keep_top
from ascend_patches.features.step import torch_draws
from ascend_patches.features.step.options import Array, Options
from ascend_patches.features.step.rows import Logprobs, Release, Rows, as_type, is_processed
from ascend_patches.features.step.torch_groups import BEST, BLOCK, GREEDY, SORTED, Group, Groups

# Gives so many random numbers, from 0 to `MOST`, on the device or on the host.
Uniforms = Callable[[int], Tensor | Array]
# Further under 1 than a running sum's last rounding.
MOST = 1 - 2.0**-21
Built = TypeVar("Built")
# What each builder was last given, and made of it. Most joins leave a batch's options as they are.
last_built: dict[object, tuple[list[Any], Any]] = {}


class TorchRows(Rows):
    block = BLOCK

    def __init__(
        self, logits: Tensor, edited: Tensor, token_type: torch.dtype, uniforms: Uniforms,
        options: Options, seeded: Array | None, scored: Array | bool,
    ) -> None:  # fmt: skip
        self.logits, self._edited, self._token_type = logits, edited, token_type
        self.options, self.seeded, self.scored = lambda: options, seeded, scored
        self._uniforms, self.bests = uniforms, []
        # Each row's best logit and mass, if the draw has found those of the model's own logits.
        self._raw: tuple[Tensor, Tensor] | None = None

    def draw(self, release: Release | None, mode: str) -> Tensor:
        device, vocab, keeps = self.logits.device, self.logits.shape[1], is_processed(mode)
        groups = self._groups = _reused(
            Groups, device, vocab, keeps, self.seeded, self.scored, *self.options()
        )
        self._noise: Any = self._uniforms(math.prod(groups.noise)) if groups.has_noise else None
        if isinstance(self._noise, np.ndarray):
            self._noise = upload(self._noise, device)
        self._ordered = _select(self._edited, groups.order)
        # For greedy rows alone, that pass would cost more than the release's whole step.
        if groups.has_noise or self.seeded is not None:
            self._ordered = _without_nan(self._ordered)
        is_one_kind = len(groups.each) == 1
        parts = [self._ordered] if is_one_kind else self._ordered.split_with_sizes(groups.sizes)
        self._tokens: list[Tensor] = []
        self._processed: list[Tensor] = []
        dtype = self._token_type if is_one_kind and not mode else torch.int64
        for logits, group in zip(parts, groups.each, strict=True):
            self._draw(logits, group, release, keeps, dtype)
        self._drawn = self._in_place(self._tokens)
        return as_type(self._drawn.squeeze(1), self._token_type)

    def score(self, tokens: Tensor, count: int, mode: str) -> Logprobs:
        rows, back = self._groups.scored or (None, None)
        raw = self._raw if rows is None and mode == "raw_logprobs" else None
        if is_processed(mode):
            logits = _select(self._in_place(self._processed), rows)
        elif self._groups.back is None and self._edited is self.logits:
            logits = _select(self._ordered, rows)
        else:
            logits = _without_nan(_select(self.logits, rows))
        if not raw:
            is_normal = mode.endswith("logprobs")
            logits = logits.log_softmax(1, dtype=torch.float32) if is_normal else logits.float()
        drawn = _select(self._drawn, rows)
        ids = tokens.unsqueeze(1) if rows is None else as_type(drawn, tokens.dtype)
        # A release leaves -1 after a rejected draft token.
        scores = own = get_columns(logits, drawn if self.seeded is None else drawn.clamp(min=0))
        if count:
            values, best = logits.topk(count)
            ids, scores = torch.cat([ids, as_type(best, ids.dtype)], 1), torch.cat([own, values], 1)
        # A sum of bool would first cast it all to fp32. bf16 holds a block's count exactly.
        blocks = logits.ge_(own).unflatten(1, (-1, math.gcd(logits.shape[1], BLOCK)))
        ranks = blocks.sum(2).sum(1, dtype=torch.float32).int()
        if raw:
            scores = (scores - raw[0]).sub_(raw[1].log().squeeze(2))
        return _select(ids, back), _select(scores, back), _select(ranks, back)

    def accept(self, drafts: Tensor, starts: Array, first_drafts: Array, places: int) -> Tensor:
        """The tokens by request, with -1 after its last. Its draft tokens are at `first_drafts`."""
        rows, wanted, is_unused = _reused(_by_request, drafts.device, starts, first_drafts, places)
        drawn = as_type(self._drawn, torch.int32).squeeze(1)[rows]
        ends = (drawn[:, :-1] != drafts[wanted]) | is_unused
        ends = ends if places == 2 else ends.cumsum(1, dtype=torch.int32) > 0
        drawn[:, 1:].masked_fill_(ends, -1)
        return drawn

    def inputs_of(self, row: int) -> tuple[Tensor, Tensor]:
        edited, groups = self._edited[row], self._groups
        if not groups.has_noise:
            return edited, edited.new_zeros(2)
        return edited, self._noise.view(groups.noise)[:, int(groups.places[row]), 0]

    def _draw(
        self, logits: Tensor, group: Group, release: Any, keeps: bool, dtype: torch.dtype
    ) -> None:
        """If it `keeps`, the rows that the tokens are drawn from are left for `score`."""
        if group.kind == BEST:
            noise = self._noise.as_strided(*group.noise)
            tokens, best = torch_draws.from_the_best(logits, group, noise, dtype)
            self._tokens.append(tokens)
        elif group.kind == GREEDY:
            self._tokens.append(tokens := logits.argmax(1, keepdim=True))
            best = get_columns(logits, tokens).squeeze(1)
        else:
            is_filtered = keeps or group.kind == SORTED or group.margin is not None
            logits = logits * group.scale if is_filtered else logits
            best = as_type(logits.amax(1, keepdim=True), torch.float32)
            if group.margin is not None:
                logits.masked_fill_(logits < best + group.margin * group.scale, -torch.inf)
            if group.kind == SORTED:
                top_k = None if group.top_k is None else group.top_k.squeeze(1)
                keep_top(logits, top_k, group.top_p.squeeze(1) if group.has_top_p else None)
            if own := group.own:
                # A softmax takes more passes over so long a row.
                weights = logits - best if own == len(logits) else logits[:own] - best[:own]
                if group.is_scaled and not is_filtered:
                    weights *= group.scale
                noise = self._noise.as_strided(*group.noise)
                tokens, mass = torch_draws.from_all(weights.exp_(), group, noise)
                self._tokens.append(tokens)
                is_whole = len(self._groups.each) == 1 and self._edited is self.logits
                if is_whole and not (is_filtered or group.is_scaled):
                    self._raw = best, mass
            if own < len(logits):
                seeded = logits[
                    own:
                ]  # the release may write to it, and its kernels want it aligned
                tokens = release(seeded.clone() if keeps or own else seeded, self._groups.seeded)
                self._tokens.append(as_type(tokens, torch.int64).unsqueeze(1))
            best = best.squeeze(1)
        if keeps:
            self._processed.append(logits)
        self.bests.append(best)

    def _in_place(self, parts: list[Tensor]) -> Tensor:
        return _select(torch.cat(parts) if len(parts) > 1 else parts[0], self._groups.back)


def host_uniforms(count: int) -> Array:
    """The 310P's release draws its noise on the host too."""
    return torch.empty(count, dtype=torch.float32, device="cpu").uniform_(0, MOST).numpy()


def _reused(build: Callable[..., Built], *arguments: Any) -> Built:
    key = [each.tobytes() if isinstance(each, np.ndarray) else each for each in arguments]
    last = last_built.get(build)
    if last is None or last[0] != key:
        last = key, build(*arguments)
        if not runtime.is_on_trial:  # sleep may discard what is made at the start
            last_built[build] = last
    built: Built = last[1]
    return built


def _by_request(device: torch.device, starts: Array, firsts: Array, places: int) -> list[Tensor]:
    """Each place's row, its draft token's number, and whether it has none."""
    nth, counts = np.arange(places), np.diff(starts)[:, None] - 1
    rows, unused = starts[:-1, None] + np.minimum(nth, counts), nth[:-1] >= counts
    return upload_all(device, rows, np.where(unused, 0, firsts[:, None] + nth[:-1]), unused)


def _select(tensor: Tensor, rows: Tensor | None) -> Tensor:
    return tensor if rows is None else tensor.index_select(0, rows)


def _without_nan(logits: Tensor) -> Tensor:
    """A copy with -inf for NaN, and a large number for +inf."""
    if runtime.profile.name == "310p":  # it has no such operator, and no infinity
        return logits.masked_fill(logits != logits, -torch.inf)
    return logits.nan_to_num(-torch.inf, min(torch.finfo(logits.dtype).max, 1e30), -torch.inf)
