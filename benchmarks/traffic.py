"""Requests that go on with real text, and that end and are replaced."""

import functools
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

from ascend_patches.harness.driver import ROOM, Driver
from ascend_patches.harness.request import Request
from benchmarks.contenders import FOLDER

# Requests take these options in turn.
Mix = Sequence[dict[str, Any]]
# Each has a tokeniser of about that size; see `prepare`.
VOCABULARIES = (32_000, 151_936, 262_144)
VOCAB = VOCABULARIES[1]


def prepared(name: str, command: str) -> Any:
    if not (FOLDER / name).exists():
        raise FileNotFoundError(f"{FOLDER / name} is missing. Run `python -m {command}` first.")
    return np.load(FOLDER / name)


@functools.cache
def _text(vocab: int) -> Any:
    if vocab not in VOCABULARIES:  # a toy size
        return np.random.default_rng(0).integers(vocab, size=4 * ROOM)
    return prepared("text.npz", "benchmarks.prepare TEXT")[str(vocab)]


class Traffic:
    """`churn` is the chance that a request ends at a step. One like it takes its place."""

    def __init__(
        self,
        mix: Mix,
        requests: int,
        vocab: int,
        prompt: int,
        output: int,
        drafts: int = 0,
        churn: float = 0,
    ) -> None:
        self._rng, self._options = np.random.default_rng(0), list(islice(cycle(mix), requests))
        self._vocab, self._lengths, self._churn = vocab, (prompt, output, drafts), churn
        # What each request is about to write.
        self.ahead: list[list[int]] = [[] for _ in range(requests)]
        self.requests = [self.new_request(index) for index in range(requests)]

    def new_request(self, index: int) -> Request:
        (prompt, output, drafts), text = self._lengths, _text(self._vocab)
        start = self._rng.integers(len(text) - prompt - output - ROOM)
        passage = np.split(text[start : start + prompt + output + ROOM], [prompt, prompt + output])
        *history, self.ahead[index] = (part.tolist() for part in passage)
        return Request(*history, self.ahead[index][:drafts], **self._options[index])

    def driver(self, kind: type[Driver], device: torch.device) -> Any:
        longest = max(len(request.prompt) + len(request.output) for request in self.requests)
        return kind(self.requests, self._vocab, device, max_length=(longest // ROOM + 2) * ROOM)

    def advance(self, driver: Driver) -> None:
        """Draft tokens are right up to a random point."""
        gains = self._rng.integers(1, [request.rows + 1 for request in self.requests]).tolist()
        sampled = []
        for request, ahead, gain in zip(self.requests, self.ahead, gains, strict=True):
            sampled.append(ahead[:gain])
            del ahead[:gain]
            request.drafts = ahead[: len(request.drafts)]
        driver.advance(sampled)
        for index in np.flatnonzero(self._rng.random(len(sampled)) < self._churn).tolist():
            driver.replace(index, self.new_request(index))
