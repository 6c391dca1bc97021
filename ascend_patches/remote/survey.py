"""What the model does with no option set. Every option is judged against this."""

import math
import random
from collections.abc import Sequence
from functools import cached_property

from ascend_patches.remote.api import Api, Failure
from ascend_patches.remote.messages import Answer, Request, Row, Tokens, request

LENGTH = 9  # of a plain answer: two steps with three draft tokens
LEAST_MARGIN = 0.3  # above two steps of bfloat16 at a logit of 30
_WIDTHS = (20, 5)  # vLLM's default limit of logprobs, and OpenAI's
_TEXTS = ("1,", "The", "red, green,", "yes no yes", "Once upon a", "It is", "A, B", "I think")
_PATHS, _MOST_PATHS = 10, 25
COMMON_IDS = range(300, 900)  # pieces of words, in most vocabularies


class Untold(Exception):
    """Why a probe cannot tell."""


class Survey:
    """A row is asked for alone, as a greedy answer of one token.

    Raw and processed logprobs are then the same, and no draft token takes part.
    """

    def __init__(self, api: Api, rng: random.Random, stated_mode: str | None) -> None:
        self.api, self.rng, self.stated_mode = api, rng, stated_mode
        self.seen_mode: str | None = None
        self.right: set[str] = set()  # the probes that have passed
        self.first_draws_misfit = False  # so the temperature itself is wrong, whatever drafts do
        self.served: dict[str, list[Request]] = {}  # each probe's requests that have options
        self.doubted: set[Tokens | None] = set()  # rows with a fault; a second must be elsewhere
        self._texts = rng.sample(_TEXTS, len(_TEXTS))
        self._known: dict[Tokens, Answer] = {}

    def plain(self, asked: Request) -> list[Answer]:
        outcome = self.api.ask_all([asked])[0]
        if isinstance(outcome, Failure):
            raise Untold(f"a request that the probe builds on got {outcome.error}")
        if len(outcome) != asked.answers:
            raise Untold(f"{asked.answers} prompts got {len(outcome)} answers")
        return outcome

    @cached_property
    def paths(self) -> list[Answer]:
        """Greedy answers to short prompts."""
        return self._new_paths(_PATHS)

    def widen(self, count: int = _PATHS // 2) -> None:
        """For a probe that has to try again, or that looks for a rare case."""
        if len(self.paths) < _MOST_PATHS:
            self.paths += self._new_paths(count)

    def _new_paths(self, count: int) -> list[Answer]:
        texts, self._texts = self._texts[: count // 2], self._texts[count // 2 :]
        prompts = [ids for text in texts if (ids := self.api.tokenize(text))]
        while len(prompts) < count:
            a, b = self.rng.sample(COMMON_IDS, 2)
            # A prompt that repeats brings n-gram draft tokens.
            prompts.append((a,) if len(prompts) % 2 else (a, b, a, b, a))
        start = self.api.tokenize("", add_special_tokens=True)[:1]
        return self.plain(Request(tuple(start + prompt for prompt in prompts), LENGTH))

    def some_paths(self) -> list[Answer]:
        """Those that ran to their length, in a new order."""
        whole = [path for path in self.paths if path.finish == "length"]
        if len(whole) < 2:
            raise Untold("the model ends its answers too soon")
        return self.rng.sample(whole, len(whole))

    @property
    def ordinary(self) -> set[int]:
        """Tokens that are known not to end an answer."""
        return {token for path in self.paths for token in path.tokens[:-1]}

    @property
    def histories(self) -> list[Tokens]:
        return list(dict.fromkeys(each for path in self.paths for each in path.histories))

    @cached_property
    def width(self) -> int:
        """How many logprobs the server gives, or 0."""
        asked = (request(self.paths[0].prompt, 1, logprobs=width) for width in _WIDTHS)
        served = (each for each in asked if not isinstance(self.api.ask(each), Failure))
        return next((each.options["logprobs"] for each in served), 0)

    def rows(self, histories: Sequence[Tokens]) -> list[Row]:
        new = tuple(dict.fromkeys(each for each in histories if each not in self._known))
        if new:
            self._known.update(zip(new, self._next_tokens(new), strict=True))
        return [self._known[each].rows[0] for each in histories]

    def pieces(self, path: Answer) -> list[str]:
        """The text of each of its first tokens, while that is sure and plain."""
        self.rows(path.histories)
        pieces: list[str] = []
        for history, token in zip(path.histories, path.tokens, strict=True):
            alone = self._known[history]
            if alone.tokens != (token,) or not alone.text or "\ufffd" in alone.text:
                break
            pieces.append(alone.text)
        return pieces

    @cached_property
    def noise(self) -> float:
        """The most that a gap between two good tokens moved, from one batch to another."""
        first = dict(zip(self.histories, self.rows(self.histories), strict=True))
        again = self.rng.sample(self.histories, min(24, len(first)))
        noise = 0.0
        for batch in filter(None, (*([each] for each in again[:6]), again[6:12], again[12:])):
            for history, answer in zip(batch, self._next_tokens(tuple(batch)), strict=True):
                row, best = answer.rows[0], list(first[history].items())[:5]
                moves = [0, *(row[token] - value for token, value in best if token in row)]
                noise = max(noise, max(moves) - min(moves))
        return noise

    @property
    def margin(self) -> float:
        """Logprobs that are nearer than this may come in either order."""
        return max(LEAST_MARGIN, 2 * self.noise)

    @cached_property
    def has_logprobs(self) -> bool:
        """And not logits, which do not show how much lies outside a row."""
        return are_logprobs(self.rows(self.histories))

    def _next_tokens(self, histories: tuple[Tokens, ...]) -> list[Answer]:
        if not self.width:
            raise Untold(f"it is judged by logprobs, and the server does not give {_WIDTHS[-1]}")
        answers = self.plain(Request(histories, 1, {"logprobs": self.width}))
        for rows in (answer.rows for answer in answers):
            if not rows or len(rows[0]) < self.width or math.isnan(sum(rows[0].values())):
                raise Untold("it is judged by logprobs, and some are missing")
        return answers


def mass(row: Row) -> float:
    return sum(math.exp(min(value, 1)) for value in row.values())


def are_logprobs(rows: Sequence[Row]) -> bool:
    return 0.01 < max(map(mass, rows)) < 1.02
