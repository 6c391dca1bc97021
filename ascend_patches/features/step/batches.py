"""The batches that `verify`, `bench` and the self-check put through a release's samplers."""

from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ascend_patches.features.step import reference
from ascend_patches.features.step.plan import Options
from ascend_patches.harness.checks import Model, Workload, assert_close
from ascend_patches.harness.request import Request

MakeDriver = Callable[[list[Request], int, torch.device], Any]
DEFAULT: dict[str, Any] = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
NARROW: list[dict[str, Any]] = [DEFAULT, {}, {"temperature": 1.5, "top_k": 3, "logprobs": 2}]
MIXED: list[dict[str, Any]] = [*NARROW, {"temperature": 1.0, "top_p": 0.9}, {"temperature": 0.8}]


def long_tailed(rows: int, vocab: int, dtype: torch.dtype) -> Tensor:
    """Each row is the same logits, shifted."""
    ranks = torch.randperm(vocab, generator=torch.Generator().manual_seed(0))
    row = (-1.25 * ranks.log1p()).to(dtype)
    return torch.stack([row.roll(number * 997) for number in range(rows)])


def requests_of(options: list[dict[str, Any]], count: int) -> list[Request]:
    return [Request(output=[0], **own) for own in islice(cycle(options), count)]


def options_of(requests: list[Request], vocab: int) -> Options:
    """One entry a row of logits."""
    numbers = [(r.temperature, r.top_k or vocab, r.top_p or 1, r.min_p or 0, 0) for r in requests]
    return Options(*np.repeat(np.float32(numbers), [r.rows for r in requests], 0).T)  # type: ignore[arg-type]


def compare(
    make: MakeDriver, options: list[dict[str, Any]], count: int, drafts: int, vocab: int,
    dtype: torch.dtype, device: torch.device,
) -> None:  # fmt: skip
    """Each token is one that its row's filters keep, and its logprobs are the model's."""
    requests = requests_of(options, count)
    logits = long_tailed(count * (drafts + 1), vocab, dtype)
    for request, best in zip(requests, logits.argmax(1).view(count, -1).tolist(), strict=True):
        request.drafts, request.logprobs = best[:-1], None if drafts else request.logprobs
    output = make(requests, vocab, device).step(logits.to(device, copy=True))
    tokens = output.sampled_token_ids.cpu().long()
    if hasattr(output, "num_sampled"):
        tokens[torch.arange(drafts + 1) >= output.num_sampled.cpu()[:, None]] = -1
    # The reference is slow, and later requests repeat the options.
    some = requests[: len(options)]
    rows = len(some) * (drafts + 1)
    allowed = reference.probabilities(logits[:rows], options_of(some, vocab), slack=1e-2)
    for request, drawn, kept in zip(some, tokens.tolist(), allowed.split(drafts + 1), strict=False):
        said = [token for token in drawn if token >= 0]
        if not all(kept[nth, token] > 0 for nth, token in enumerate(said)):
            raise AssertionError("a token is one that its request's filters drop")
        if not said or said[:-1] != request.drafts[: len(said) - 1]:
            raise AssertionError("the accepted tokens are not the draft tokens")
        if len(said) <= drafts and said[-1] == request.drafts[len(said) - 1]:
            raise AssertionError("a draft token was drawn and yet rejected")
    if output.logprobs_tensors is not None:
        ids, scores, ranks = (part[:rows].cpu() for part in output.logprobs_tensors[:3])
        expected = logits[:rows].double().log_softmax(1)
        assert_close(scores, expected.gather(1, ids.long()), ulps=1000)
        assert_close(scores[:, 1:], expected.topk(ids.shape[1] - 1).values, ulps=1000)
        own = logits[:rows].gather(1, tokens[:rows])
        if not (
            ids[:, :1].long().equal(tokens[:rows]) and ranks.equal((logits[:rows] >= own).sum(1))
        ):
            raise AssertionError("a logprob's id or rank is not its token's")


def workload(make: MakeDriver, model: Model) -> Workload:
    count = model.requests
    driver = make(requests_of([DEFAULT], count), model.vocab, model.device)
    fresh = long_tailed(count, model.vocab, model.dtype).to(model.device)
    logits = fresh.clone()
    return Workload(
        f"the whole step: {count} requests, temperature 0.7, top-k 20, top-p 0.8",
        lambda: driver.step(logits),
        lambda: logits.copy_(fresh),  # some releases filter in place
    )
