"""A V2 step's bad words: 64 a request, taken from the text that it is about to write."""

import random
from itertools import product
from typing import Any

import torch

from benchmarks.serving import v2_step
from benchmarks.targets import LINEAR_GROWTH, Results, speedup

_SHAPE = {"vocab": 151_936, "history": 1280}


def _words(ahead: list[int]) -> dict[str, Any]:
    rng = random.Random(ahead[0])
    starts = [rng.randrange(len(ahead) - 4) for _ in range(64)]
    return {"bad_words": [ahead[start : start + rng.randint(1, 4)] for start in starts]}


def headline(device: torch.device) -> Results:
    yield v2_step("bad_words", _words, device, requests=256, drafts=3, **_SHAPE)


def sweep(device: torch.device) -> Results:
    for requests, drafts in product((1, 16, 128, 1024), (0, 3, 7)):
        yield v2_step("bad_words", _words, device, requests=requests, drafts=drafts, **_SHAPE)


SUITES = {"headline": headline, "sweep": sweep}
TARGETS = [
    speedup(3, "v2_bad_words", requests=256, drafts=3),
    speedup(0.95, "v2_bad_words"),
    LINEAR_GROWTH,
]
