"""One way to put requests through any of vLLM's samplers."""

from abc import ABC, abstractmethod

import torch

from ascend_patches.checks.reference import Request, Row

# Tokens that a request may gain after it has joined.
ROOM = 1024


class Driver(ABC):
    def __init__(self, requests: list[Request], vocab: int, device: torch.device) -> None:
        self.requests, self.vocab, self.device = requests, vocab, device
        self.max_length = max(len(r.prompt) + len(r.output) for r in requests) + ROOM

    @abstractmethod
    def depths(self, request: Request) -> range:
        """How many drafts each of the request's rows follows."""

    @abstractmethod
    def process(self, logits: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def advance(self, tokens: list[list[int]]) -> None:
        """Commit each request's sampled tokens, and take up its `drafts` as they now stand."""

    @abstractmethod
    def replace(self, index: int, request: Request) -> None:
        """Finish one request and let another take its place."""

    def inputs(self) -> list[int]:
        """The V2 runner's input ids: each request's last token, then its drafts."""
        return [t for r in self.requests for t in ((r.output or r.prompt)[-1], *r.drafts)]

    def rows(self) -> list[Row]:
        return [(request, depth) for request in self.requests for depth in self.depths(request)]
