"""What may be drawn from a row, and how often, if each gap in it is known only to a margin."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ascend_patches.remote.messages import Row
from ascend_patches.remote.survey import mass

_BET = 0.5
_ROUNDING = 0.002  # of a share
_FILTERS = ("top_k", "top_p", "min_p")


def chance(hits: int, draws: int, least: float, most: float) -> float:
    """Chernoff's bound on a count so far outside the range of its share."""
    seen = hits / draws if draws else least
    share = min(max(seen, least), most)
    parts = ((seen, share), (1 - seen, 1 - share))
    return math.exp(-draws * sum(a * math.log(a / b) for a, b in parts if a))


class Draw:
    """Of the row's tokens, the best `sure` are kept, and none past the best `possible`."""

    def __init__(self, row: Row, options: Mapping[str, Any], margin: float, is_logprobs: bool):
        self._options, self._margin = options, margin
        self._tokens, self._values = list(row), list(row.values())
        temperature, best = options["temperature"], self._values[0]
        self.weights = [math.exp((value - best) / temperature) for value in self._values]
        self._slack = math.exp(min(margin / temperature, 50))
        # The weight of the tokens outside the row, where it can be known.
        self._rest = None
        if is_logprobs and temperature == 1:
            self._rest = max(1 - mass(row), 0) / math.exp(best)
        self._is_filtered = any(name in options for name in _FILTERS)
        self.sure = sum(self._keeps(place, -1) for place in range(len(row)))
        self.possible = sum(self._keeps(place, 1) for place in range(len(row)))

    def _keeps(self, place: int, luck: int) -> bool:
        """With all the noise for the token (1), or against it (-1)."""
        top_k, top_p = self._options.get("top_k"), self._options.get("top_p")
        value = self._values[place] + luck * self._margin
        if luck < 0 and self._is_filtered and value < self._values[-1]:
            return False  # tokens outside the row may pass it
        better = [w for i, w in enumerate(self.weights) if i != place and self._values[i] > value]
        if top_k and len(better) >= top_k:
            return False
        if top_p:
            if (whole := self._whole(luck)) is None:
                return luck > 0
            if _share(sum(better), max(whole - sum(better), 0) * self._slack**luck) >= top_p:
                return False
        return bool(self.weights[place] * self._slack**luck >= self._options.get("min_p", 0))

    def _whole(self, luck: int) -> float | None:
        """The weight that top-p takes its share of, if the row shows it."""
        if not (top_k := self._options.get("top_k")):
            return None if self._rest is None else sum(self.weights) + self._rest
        if luck < 0:
            return sum(self.weights[:top_k])
        # Top-k also keeps each token that ties with its last.
        bar = self._values[:top_k][-1] - self._margin
        near = sum(value >= bar for value in self._values)
        return sum(self.weights[:near]) if near < len(self._values) else None

    def share_of_best(self, count: int) -> tuple[float, float]:
        """The least and the most, among the draws that `misfit` counts."""
        weights, rest = self.weights, self._counted_rest or 0
        sure, possible = weights[: self.sure], weights[: self.possible]
        least = _share(sum(sure[:count]), (sum(possible[count:]) + rest) * self._slack)
        most = _share(sum(possible[:count]) * self._slack, sum(sure[count:]) + rest)
        return max(least - _ROUNDING, 0), min(most + _ROUNDING, 1)

    @property
    def _counted_rest(self) -> float | None:
        return None if self._is_filtered else self._rest

    def _counted(self, drawn: Sequence[int]) -> Sequence[int]:
        if self._counted_rest is not None:
            return drawn
        return [token for token in drawn if token in self._tokens]

    def excess(self, drawn: Sequence[int]) -> float:
        """Evidence that the best token comes too often. It may be added up over rows.

        On a right server its exponential averages 1 at most, so it reaches x with chance e**-x.
        """
        drawn, most = self._counted(drawn), self.share_of_best(1)[1]
        fair = len(drawn) * math.log1p(most * math.expm1(_BET))
        return _BET * drawn.count(self._tokens[0]) - fair

    def misfit(self, drawn: Sequence[int], rare: float) -> tuple[str, str] | None:
        """What was expected and what came, if the chance of these draws is below `rare`."""
        allowed = self._tokens[: self.possible]
        if self.possible < len(self._tokens) and (strays := set(drawn) - set(allowed)):
            return f"only {allowed}", f"{sorted(strays)[:8]} too"
        drawn = self._counted(drawn)
        for count in (1, 2, 4, len(self._tokens)):
            best, (least, most) = self._tokens[:count], self.share_of_best(count)
            hits = sum(token in best for token in drawn)
            if chance(hits, len(drawn), least, most) < rare:
                expected = f"{best} in {least:.0%} to {most:.0%} of the draws"
                return expected, f"{hits} of {len(drawn)}"
        return None


def _share(part: float, others: float) -> float:
    return part / (part + others) if part else 0
