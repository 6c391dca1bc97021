"""Five kinds of traffic, in which requests join and leave, for `bench` and the benchmarks."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ascend_patches.harness.driver import ROOM, Driver
from ascend_patches.harness.request import Request

Options = Mapping[str, Any]
PROMPT, ANSWER = 1024, 300  # in tokens; an answer's length is a mean


class Mix(NamedTuple):
    name: str
    options: Sequence[Options]  # each is as likely as any other
    drafts: int = 0


_CHAT = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
_TOP_P = {"temperature": 1.0, "top_p": 0.95}
_SEED, _REPETITION = _CHAT | {"seed": 7}, _CHAT | {"repetition_penalty": 1.05}
# In an order that gives a small batch several kinds.
_API: list[Options] = [_CHAT, {}, _TOP_P, _SEED, _CHAT, _REPETITION, _CHAT, {}, _CHAT]
MIXES = {
    "chat": Mix("chat", [_CHAT]),
    "penalty": Mix("chat with a penalty", [_CHAT | {"presence_penalty": 1.5}]),
    "reasoning": Mix("reasoning with a draft token", [{"temperature": 0.6, "top_p": 0.95}], 1),
    "rollout": Mix("RL rollout", [{"temperature": 1.0, "logprobs": 0}]),
    "api": Mix("API mix", [*_API, _CHAT | {"logprobs": 5}, *_API, _TOP_P]),
}


def made_up_logits(vocab: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Rows that follow Zipf's law, from an open choice to a nearly certain one."""
    ranks = torch.randperm(vocab, generator=torch.Generator().manual_seed(0)).log1p()
    rows = [-(1.5 + nth / 4) * ranks.roll(997 * nth) for nth in range(17)]
    return torch.stack(rows).to(dtype).to(device)


def made_up_text(vocab: int) -> Any:
    """Small ids recur, and large ones are rare."""
    return (vocab ** np.random.default_rng(0).random(32 * ROOM)).astype(int) - 1


class Passages:
    """Requests that each go on with a passage of `text`. They take `options` in turn."""

    def __init__(
        self,
        options: Sequence[Options],
        text: Any,
        requests: int,
        vocab: int,
        prompt: int,
        output: int,
        drafts: int = 0,
    ) -> None:
        self._rng, self._options, self._text = np.random.default_rng(0), options, text
        self._vocab, self._prompt, self._output, self._drafts = vocab, prompt, output, drafts
        # What each request is about to write.
        self.ahead: list[list[int]] = [[] for _ in range(requests)]
        self.requests = [self.new_request(index) for index in range(requests)]

    def new_request(self, index: int) -> Request:
        return self._request(index, self._options[index % len(self._options)], self._output)

    def driver(self, kind: type[Driver], device: torch.device) -> Any:
        longest = max(len(request.prompt) + len(request.output) for request in self.requests)
        return kind(self.requests, self._vocab, device, max_length=(longest // ROOM + 2) * ROOM)

    def advance(self, driver: Driver) -> None:
        """Draft tokens are right up to a random point."""
        gains = self._rng.integers(1, self._drafts + 2, len(self.requests)).tolist()
        sampled = []
        for index, (ahead, gain) in enumerate(zip(self.ahead, gains, strict=True)):
            sampled.append(ahead[:gain])
            del ahead[:gain]
            self.requests[index].drafts = self._drafts_of(index)
        driver.advance(sampled)

    def _request(self, index: int, options: Options, output: int) -> Request:
        known = self._prompt + output
        start = self._rng.integers(len(self._text) - known - ROOM)
        passage = self._text[start : start + known + ROOM].tolist()
        self.ahead[index] = passage[known:]
        history = passage[: self._prompt], passage[self._prompt : known]
        return Request(*history, self._drafts_of(index), **options)

    def _drafts_of(self, index: int) -> list[int]:
        return self.ahead[index][: self._drafts]


class Traffic(Passages):
    """A server's steps. Between two of them, call `next_step`, and then `join` with its result.

    The rows of `pool` are the logits, in turn. `client` is one more request, which never leaves.
    """

    def __init__(
        self,
        kind: type[Driver],
        mix: Mix,
        requests: int,
        pool: torch.Tensor,
        text: Any,
        prompt: int = PROMPT,
        client: Options | None = None,
    ) -> None:
        self._pool, self._best, self._turn = pool, pool.argmax(1).tolist(), 0
        self._leaving = requests
        total, vocab = requests + (client is not None), pool.shape[1]
        super().__init__(mix.options, text, total, vocab, prompt, ANSWER, mix.drafts)
        if client is not None:
            self.requests[-1] = self._request(requests, client, ANSWER)
        self._driver = self.driver(kind, pool.device)
        self.logits = pool.new_empty(self._driver.step_rows, vocab)

    def next_step(self) -> dict[int, Request]:
        """Give each request its tokens and its logits. Return those that take another's place."""
        self._turn += 1
        self.advance(self._driver)
        rows = (torch.arange(len(self.logits)) + self._turn) % len(self._pool)
        torch.index_select(self._pool, 0, rows.to(self._pool.device), out=self.logits)
        ended = np.flatnonzero(self._rng.random(self._leaving) < 1 / ANSWER).tolist()
        kinds = self._rng.integers(len(self._options), size=len(ended)).tolist()
        return {
            index: self._request(index, self._options[kind], 1)
            for index, kind in zip(ended, kinds, strict=True)
        }

    def next_step_with(self, options: Options) -> dict[int, Request]:
        """`next_step`, in which a request with these options is sure to join."""
        joiners = self.next_step()
        index = self._leaving - 1
        return joiners | {index: self._request(index, options, 1)} if self._leaving else joiners

    def join(self, joiners: dict[int, Request]) -> None:
        if joiners:
            self._driver.replace_all(joiners)

    def step(self) -> Any:
        return self._driver.step(self.logits)

    def warm_up(self) -> None:
        """A step with no join, and one after each kind of request has joined."""
        self.join(self.next_step())
        self.step()
        for options in self.kinds():
            self.join(self.next_step_with(options))
            self.step()

    def kinds(self) -> list[Options]:
        """Ends with the first kind, so that a batch of one is left as it began."""
        return list({id(options): options for options in self._options}.values())[::-1]

    def _drafts_of(self, index: int) -> list[int]:
        """The likeliest token of each row, as from a good drafter."""
        first = self._turn + index * (self._drafts + 1)
        return [self._best[(first + depth) % len(self._best)] for depth in range(self._drafts)]
