"""A V2 step's bad words: 64 a request, taken from the text that it is about to write."""

import random
from itertools import product

import torch

from ascend_patches.harness.v2 import V2Driver
from benchmarks import edits
from benchmarks.contenders import RELEASES
from benchmarks.race import Work, race, sized
from benchmarks.targets import LINEAR_GROWTH, Result, Results, speedup
from benchmarks.traffic import VOCAB


class _BadWordsAlone(V2Driver):
    state_class = "vllm.v1.worker.gpu.sample.bad_words:BadWordsState"


def _work(device: torch.device, **shape: int) -> Work:
    traffic, rng = edits.with_history([{}], **shape), random.Random(0)
    for request, ahead in zip(traffic.requests, traffic.ahead, strict=True):
        starts = rng.sample(range(len(ahead) - 4), 64)
        request.bad_words = [ahead[start : start + rng.randint(1, 4)] for start in starts]
    driver = traffic.driver(_BadWordsAlone, device)
    return edits.work(traffic, driver, driver.process)


def _race(device: torch.device, requests: int, drafts: int) -> Result:
    shape = sized(device, requests=requests, drafts=drafts, vocab=VOCAB, history=1280)
    return race("v2_bad_words", _work, device, RELEASES["v2"], shape, "v2_bad_words")


def headline(device: torch.device) -> Results:
    yield _race(device, 256, 3)


def sweep(device: torch.device) -> Results:
    for requests, drafts in product((1, 16, 128, 1024), (0, 3, 7)):
        yield _race(device, requests, drafts)


SUITES = {"headline": headline, "sweep": sweep}
TARGETS = [
    speedup(3, "v2_bad_words", requests=256, drafts=3),
    speedup(0.95, "v2_bad_words"),
    LINEAR_GROWTH,
]
