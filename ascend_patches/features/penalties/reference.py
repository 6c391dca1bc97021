"""The right answer, written for a reader: one request and one token at a time."""

from collections import Counter

import torch

from ascend_patches.harness.request import Row


def penalties(logits: torch.Tensor, rows: list[Row]) -> torch.Tensor:
    result = logits.cpu().to(torch.float32, copy=True)
    for values, (request, depth) in zip(result.numpy(), rows, strict=True):
        repetition, frequency, presence = request.penalties
        counts = Counter(request.output + request.drafts[:depth])
        for token in {*request.prompt, *counts}:
            if 0 <= token < len(values):
                value = float(values[token])
                value = value / repetition if value > 0 else value * repetition
                value -= frequency * counts[token]
                values[token] = value - presence * (counts[token] > 0)
    return result.to(logits.dtype)
