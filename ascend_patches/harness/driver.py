"""One way to put requests through any of vLLM's samplers.

driver = V1Driver([Request(output=[2], drafts=[3], presence_penalty=1.0)], vocab=8)
tokens = driver.sample(torch.randn(driver.step_rows, 8))
"""

import inspect
from abc import ABC, abstractmethod
from pkgutil import resolve_name
from typing import Any

import torch

from ascend_patches.harness.request import Request, Row

CPU = torch.device("cpu")
# Tokens that a request may gain after it has joined.
ROOM = 1024


class Driver(ABC):
    def __init__(
        self,
        requests: list[Request],
        vocab: int,
        device: torch.device = CPU,
        max_length: int | None = None,
    ) -> None:
        self.requests, self.vocab, self.device = requests, vocab, device
        self.max_length = max_length or max(len(r.prompt) + len(r.output) for r in requests) + ROOM
        self.build()

    @abstractmethod
    def build(self) -> None:
        """Make the samplers, and let the first requests join."""

    @abstractmethod
    def process(self, logits: torch.Tensor) -> torch.Tensor:
        """Apply penalties and bad words, in place, to one row of logits for each of `rows()`."""

    @abstractmethod
    def advance(self, tokens: list[list[int]]) -> None:
        """Commit each request's sampled tokens, and take up its `drafts` as they now stand."""

    @abstractmethod
    def replace(self, index: int, request: Request) -> None:
        """Finish one request and let another take its place."""

    def depths(self, request: Request) -> range:
        """How many draft tokens each of the request's rows follows."""
        return range(request.rows)

    def rows(self) -> list[Row]:
        return [(request, depth) for request in self.requests for depth in self.depths(request)]

    @property
    def step_rows(self) -> int:
        return sum(request.rows for request in self.requests)

    def inputs(self) -> list[int]:
        """The V2 runner's input ids: each request's last token, then its draft tokens."""
        return [t for r in self.requests for t in ((r.output or r.prompt)[-1], *r.drafts)]

    def params_of(self, request: Request) -> Any:
        return request.sampling_params(resolve_name("vllm.sampling_params:SamplingParams"))

    def ints(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.int32).to(self.device, copy=True)


def call_with(function: Any, **offered: Any) -> Any:
    """Pass those of the arguments that this release's signature names."""
    wanted = inspect.signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in wanted})
