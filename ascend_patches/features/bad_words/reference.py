"""The right answer, written for a reader: one request and one word at a time."""

import torch

from ascend_patches.harness.request import Row


def bad_words(logits: torch.Tensor, rows: list[Row]) -> torch.Tensor:
    result = logits.cpu().clone()
    for values, (request, depth) in zip(result, rows, strict=True):
        output = request.output + request.drafts[:depth]
        for *prefix, last in request.bad_words:
            if 0 <= last < len(values) and (not prefix or output[-len(prefix) :] == prefix):
                values[last] = -torch.inf
    return result
