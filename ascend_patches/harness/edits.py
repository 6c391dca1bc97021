"""The whole `Check` of a patch that edits logits in place, from requests, reference and drivers."""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ascend_patches.core import runtime
from ascend_patches.harness.checks import REPEATS, Case, Check, Model, Workload, float_dtypes
from ascend_patches.harness.driver import Driver
from ascend_patches.harness.request import Request
from ascend_patches.harness.scenarios import VOCAB, Reference, compare, production_requests, tokens
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.harness.v2 import V2Driver

# From a generator, the vocabulary, and the lengths of the prompt, the output and the draft tokens.
MakeRequest = Callable[[random.Random, int, int, int, int], Request]
# In tokens: the shortest history that a trial has room for, and how much of that it grows into.
_SHORTEST, _GROWTH = 64, 32


def check(
    request: MakeRequest, reference: Reference, drivers: Mapping[str, type[Driver]], **rest: Any
) -> Check:
    """A driver's key goes before its cases' names. The first has the trial; the last is timed."""
    edits = {label: _Edit(request, reference, kind) for label, kind in drivers.items()}
    each = list(edits.values())

    def cases(device: torch.device) -> Iterator[Case]:
        for label, edit in edits.items():
            yield from (replace(case, name=label + case.name) for case in edit.cases(device))

    return Check(cases, each[-1].workload, compare=each[0].trial, **rest)


@dataclass(frozen=True)
class _Edit:
    request: MakeRequest
    reference: Reference
    driver: type[Driver]

    def cases(self, device: torch.device) -> Iterator[Case]:
        once, count = partial(self._once, device), production_requests(device)
        for dtype in float_dtypes():
            yield Case(f"odd vocabulary, padded rows, {dtype}", partial(once, dtype=dtype))
        yield Case("ids outside the vocabulary", partial(self._strays, device))
        yield Case("requests that grow, finish and join", partial(self._serving, device))
        yield Case("a history of 16,384 tokens", partial(once, 1, 32_000, (8192, 8192, 1)))
        name = f"{count} requests, 3 drafts, {VOCAB:,} ids"
        yield Case(name, partial(once, count, VOCAB, (1024, 256, 3)))
        if device.type != "cpu":
            yield Case(f"4,096 rows of {VOCAB:,} ids", partial(once, 512, VOCAB, (16, 16, 7)))

    def _once(
        self,
        device: torch.device,
        count: int = 2,
        vocab: int = 1001,
        lengths: tuple[int, int, int] = (9, 5, 2),
        dtype: torch.dtype = torch.float32,
    ) -> None:
        rng = random.Random(0)
        requests = [self.request(rng, vocab, *lengths) for _ in range(count)]
        compare(self.driver(requests, vocab, device), self.reference, dtype, -vocab % 64)

    def _strays(self, device: torch.device) -> None:
        rng = random.Random(1)
        requests = [self.request(rng, 100, 6, 6, 2) for _ in range(3)] + [Request([3], [4], [5])]
        requests[1].prompt += [-1, 100, 10**6]
        requests[1].output[:0] = [-1, 100, 10**6]
        requests[2].drafts = [100, -1, 7]
        requests[2].bad_words += [[100]] if requests[2].bad_words else []
        compare(self.driver(requests, 100, device), self.reference, torch.float32)

    def _serving(self, device: torch.device) -> None:
        rng = random.Random(2)
        driver = self.driver([self.request(rng, 300, 20, 0, n) for n in (2, 0, 3)], 300, device)
        for step in range(20 if device.type != "cpu" else 6):
            compare(driver, self.reference, torch.float32)
            for request in driver.requests:
                request.drafts = tokens(rng, rng.randint(0, 3), 300)
            driver.advance([tokens(rng, rng.randint(1, 4), 300) for _ in driver.requests])
            if step % 3 == 2:
                fresh = self.request(rng, 300, 9, 2, 1) if step % 2 else Request([5], [], [6])
                driver.replace(rng.randrange(3), fresh)

    def trial(self, model: Model) -> None:
        """Several requests join at once, one of them long and one with no options. They grow."""
        rng, vocab, room = random.Random(0), model.vocab, _room(model)
        counts = (2, 1) if model.device.type == "cpu" else (2, 0, 3, 1, 1)
        requests = [self.request(rng, vocab, min(200, room), 8, count) for count in counts]
        dense = int(vocab * runtime.profile.tiling.sparse_share * 1.1) + 100
        requests[0].prompt = rng.sample(range(vocab), min(dense, room, vocab))
        requests.insert(1, Request([0], [0], [0]))
        driver = self._driver_for(model, requests)
        # Some V2 samplers keep the model's dtype.
        own = model.dtype if isinstance(driver, V2Driver) else torch.float32
        for dtype, repeats in ((torch.float32, REPEATS), (own, 1)):
            compare(driver, self.reference, dtype, -vocab % 64, repeats, finite=True)
            driver.advance([tokens(rng, 2, vocab) for _ in requests])

    def workload(self, model: Model) -> Workload:
        rng, length = random.Random(0), min(_room(model), 1280)
        drafts = 3 if "drafts" in model.uses and self.driver is not V1Driver else 0
        lengths = (length - length // 5, length // 5, drafts)
        requests = [self.request(rng, model.vocab, *lengths) for _ in range(model.requests)]
        driver = self._driver_for(model, requests)
        logits = torch.randn(len(driver.rows()), model.vocab, device=model.device)
        return Workload(
            f"{len(requests)} requests, {drafts} drafts, {length:,} tokens",
            lambda: driver.process(logits),
            lambda: driver.advance([tokens(rng, 1, model.vocab) for _ in requests]),
        )

    def _driver_for(self, model: Model, requests: list[Request]) -> Driver:
        # The V2 kernels are compiled for the width of the histories.
        width = _room(model) + _GROWTH if issubclass(self.driver, V2Driver) else None
        return self.driver(requests, model.vocab, model.device, max_length=width)


def _room(model: Model) -> int:
    return max(model.max_length, _SHORTEST) - _GROWTH
