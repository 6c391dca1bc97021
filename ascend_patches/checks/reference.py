"""The right answers, written for a reader: one request and one token at a time."""

from collections import Counter
from dataclasses import dataclass, field

import torch


@dataclass
class Request:
    prompt: list[int]
    output: list[int] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0
    bad_words: list[list[int]] = field(default_factory=list)


# A row of logits: its request, and how many of that request's drafts it follows.
Row = tuple[Request, int]


def penalties(logits: torch.Tensor, rows: list[Row]) -> torch.Tensor:
    result = logits.cpu().to(torch.float32, copy=True)
    for values, (request, depth) in zip(result.numpy(), rows, strict=True):
        counts = Counter(request.output + request.drafts[:depth])
        for token in {*request.prompt, *counts}:
            if 0 <= token < len(values):
                value = float(values[token])
                value = value / request.repetition if value > 0 else value * request.repetition
                value -= request.frequency * counts[token]
                values[token] = value - request.presence * (counts[token] > 0)
    return result.to(logits.dtype)


def bad_words(logits: torch.Tensor, rows: list[Row]) -> torch.Tensor:
    result = logits.cpu().clone()
    for values, (request, depth) in zip(result, rows, strict=True):
        output = request.output + request.drafts[:depth]
        for *prefix, last in request.bad_words:
            if 0 <= last < len(values) and (not prefix or output[-len(prefix) :] == prefix):
                values[last] = -torch.inf
    return result
