"""Every kind of row goes through a release's real samplers, and each row is audited."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from ascend_patches.features.step import audit, handing_back, rows
from ascend_patches.harness import scenarios, traffic, worker
from ascend_patches.harness.checks import REPEATS, Case, Check, Model, Workload, float_dtypes
from ascend_patches.harness.driver import Driver
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.harness.v2 import V2Driver

CHAT: dict[str, Any] = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
KINDS: list[dict[str, Any]] = [
    {"temperature": 1.5, "top_k": 8, "top_p": 0.9, "logprobs": 2},
    {"presence_penalty": 2.0, "repetition_penalty": 1.5},
    {"temperature": 1.0, "logprobs": 0},
    {"temperature": 1.2, "top_p": 0.6},
    {"temperature": 2.0, "top_k": 5, "seed": 1},
    {"temperature": 2.0, "top_k": 200, "min_p": 0.05, "logit_bias": {7: 3.0}},
]


def long_tailed(count: int, vocab: int, dtype: torch.dtype) -> Tensor:
    """Each row is the same logits, shifted. Steps of an eighth make ties, as bf16 does."""
    ranks = torch.randperm(vocab, generator=torch.Generator().manual_seed(0))
    row = ((-10 * ranks.log1p()).round() / 8).to(dtype)
    return torch.stack([row.roll(number * 997) for number in range(count)])


def requests_of(options: list[dict[str, Any]], count: int) -> list[Request]:
    return [Request(output=[0], **own) for own in islice(cycle(options), count)]


def compare(
    kind: type[Driver], count: int, drafts: int, vocab: int, dtype: torch.dtype,
    device: torch.device,
) -> None:  # fmt: skip
    requests, places = requests_of(KINDS, count), drafts + 1
    # The padding is a guard, which would win if it were read. Each row has a banned stretch.
    padded = torch.full((count * places, vocab + -vocab % 64), 99.0, dtype=dtype)
    padded[:, :vocab] = long_tailed(len(padded), vocab, dtype)
    padded[:, vocab // 3 : vocab // 2] = -torch.inf
    bests = padded[:, :vocab].argmax(1).view(count, -1).tolist()
    for request, best in zip(requests, bests, strict=True):
        request.output, request.drafts = best[-1:], best[:-1]
        request.logprobs = None if drafts else request.logprobs
        # vLLM's own noise needs a GPU.
        request.seed = request.seed if worker.is_ascend() or device.type == "cuda" else None
    driver: Any = kind(requests, vocab, device)
    # Some faults of the chip show only after several launches.
    repeats = 1 if device.type == "cpu" else REPEATS
    for nth in range(repeats):
        guarded = padded.to(device, copy=True)
        with audit.watched() as judges:
            said = driver.sample(guarded[:, :vocab])
        if not judges:
            return  # the release serves such steps
        # The reference is slow, so the repeats share one row of each kind.
        for row in range(nth, min(count, len(KINDS)) * places, repeats):
            if judges[0](len(padded) - 1 - row)():
                raise AssertionError("a token or logprob is not what its row must give")
        if not guarded[:, vocab:].cpu().equal(padded[:, vocab:]):
            raise AssertionError("the memory after a row was written to")
        for request, tokens in zip(requests, said, strict=True):
            _check_acceptance(request.drafts, tokens)


def _check_acceptance(drafts: list[int], said: list[int]) -> None:
    if not said or said[:-1] != drafts[: len(said) - 1]:
        raise AssertionError("the accepted tokens are not the draft tokens")
    if len(said) <= len(drafts) and said[-1] == drafts[len(said) - 1]:
        raise AssertionError("a draft token was drawn and yet rejected")


def _cases(kind: type[Driver], device: torch.device) -> Iterator[Case]:
    small, dtype = partial(compare, kind, len(KINDS)), float_dtypes()[-1]
    for each in float_dtypes():
        yield Case(
            f"odd vocabulary, {each}", partial(small, 0, scenarios.SMALL_VOCAB, each, device)
        )
    yield Case("2 draft tokens", partial(small, 2, scenarios.SMALL_VOCAB, dtype, device))
    # Triton's interpreter would take minutes over a full batch.
    for drafts in () if device.type == "cpu" else (0, 3):
        name = f"256 mixed requests, {drafts} draft tokens, {scenarios.VOCAB:,} ids"
        yield Case(name, partial(compare, kind, 256, drafts, scenarios.VOCAB, dtype, device))


def _trial(kind: type[Driver], model: Model) -> None:
    if model.vocab >= handing_back.SHORTEST_ROW:
        for drafts in {0, 1 * ("drafts" in model.uses)}:
            compare(kind, len(KINDS), drafts, model.vocab, model.dtype, model.device)


def _workload(kind: type[Driver], model: Model) -> Workload:
    driver: Any = kind(requests_of([CHAT], model.requests), model.vocab, model.device)
    pool = traffic.made_up_logits(model.vocab, model.dtype, model.device)
    fresh = pool.repeat(-(-model.requests // len(pool)), 1)[: model.requests]
    logits = fresh.clone()
    return Workload(
        f"the whole step: {model.requests} chat requests",
        lambda: driver.step(logits),
        lambda: logits.copy_(fresh),  # some releases filter in place
    )


def _check(runner: str, kind: type[Driver], *entries: str) -> Check:
    auditors: dict[str, Callable[..., object]] = dict.fromkeys(entries, audit.of_step)
    return Check(
        partial(_cases, kind),
        partial(_workload, kind),
        compare=partial(_trial, kind),
        when={runner},
        release_may_serve=True,
        has_kernel=lambda model: model.vocab in rows.KERNEL_VOCABULARIES,
        auditors=auditors,
    )


CHECKS = {
    "v1_step": _check("v1", V1Driver, "v1:forward", "v1:forward_with_drafts"),
    "v2_step": _check("v2", V2Driver, "v2:call", "v2:call_with_drafts"),
    "v2_step_310p": _check("v2", V2Driver, "v2_310p:call", "v2_310p:call_with_drafts"),
}
