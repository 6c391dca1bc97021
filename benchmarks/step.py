"""A whole step from logits to tokens."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import torch

from ascend_patches.features.filters.reference import kept_by_reference
from ascend_patches.features.step import ops
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.harness.v2 import V2Driver
from benchmarks import fixes, step_logits
from benchmarks.contenders import PEERS, RELEASES
from benchmarks.race import Work, race, sized
from benchmarks.targets import Result, Results, Target, cost, speedup
from benchmarks.traffic import VOCAB, Mix, Traffic

OURS = ("kernels", "torch")
_SHAPE = {"requests": 256, "vocab": VOCAB, "prompt": 1024, "output": 256}
_CHAT = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
_TOP_P = {"temperature": 1.0, "top_p": 0.9}
_PENALTY, _SEEDED = _CHAT | {"repetition_penalty": 1.05}, _CHAT | {"seed": 1}
_LOGPROBS = _CHAT | {"logprobs": 5}
# These are the arguments of `Traffic`. In a step, the batch stays the same.
STEPS: dict[str, dict[str, Any]] = {
    "default": {"mix": [_CHAT]},
    "penalty": {"mix": [_PENALTY]},
    "drafts": {"mix": [_CHAT], "drafts": 3},
    "logprobs": {"mix": [_LOGPROBS]},
    "seeded": {"mix": [_SEEDED, *[_CHAT] * 15]},
    "top-p": {"mix": [_TOP_P]},
    "mix": {"mix": [{}, _CHAT, _TOP_P]},
    "temperature": {"mix": [{"temperature": 0.7}]},
    "greedy": {"mix": [{}]},
}
# In traffic, requests come and go: one lasts 300 tokens on average.
_API = [*[_CHAT] * 8, *[{}] * 4, *[_TOP_P | {"top_p": 0.95}] * 3, *[_SEEDED, _PENALTY] * 2]
TRAFFIC: dict[str, dict[str, Any]] = {
    "chat": {"mix": [_CHAT]},
    "chat with a penalty": {"mix": [_CHAT | {"presence_penalty": 1.5}]},
    "reasoning": {"mix": [{"temperature": 0.6, "top_p": 0.95}], "drafts": 1},
    "rollout": {"mix": [{"temperature": 1.0, "logprobs": 0}]},
    "api": {"mix": [*_API, _LOGPROBS]},
}


def _work(mix: Mix, device: torch.device, runner: str, flat: bool = False, **shape: Any) -> Work:
    traffic = Traffic(mix, **shape)
    driver = traffic.driver(V1Driver if runner == "v1" else V2Driver, device)
    fresh = step_logits.real(driver.step_rows, driver.vocab, device)
    fresh = torch.randn_like(fresh) / 8 if flat else fresh
    logits = fresh.clone()

    def between() -> None:
        logits.copy_(fresh)  # a release may filter in place
        traffic.advance(driver)

    def check() -> dict[str, Any]:
        with mock.patch.object(ops, "sample", wraps=ops.sample) as ours:
            tokens = driver.step(logits).sampled_token_ids[:3, 0].tolist()
        for index, token in enumerate(tokens if ours.called else ()):
            request = driver.requests[index]
            if not _may_draw(request, fresh[index * request.rows], token):
                raise AssertionError("a token is one that its request's filters drop")
        return {"fell_back": not ours.called}

    return Work(partial(driver.step, logits), between, check)


def _may_draw(request: Request, logits: torch.Tensor, token: int) -> bool:
    if request.penalties != Request().penalties:
        return True
    if not request.temperature:
        return bool(logits[token] == logits.max())
    top_k, top_p = torch.tensor([[request.top_k or len(logits)], [(request.top_p or 1) + 1e-3]])
    scaled = logits[None].cpu().double() / request.temperature
    return bool(kept_by_reference(scaled, top_k, top_p)[0, token])


def _race(
    name: str, device: torch.device, among: tuple[str, ...], mix: Mix, runner: str, **shape: Any
) -> Result:
    shape = sized(device, runner=runner, **_SHAPE | shape)
    return race(name, partial(_work, mix), device, RELEASES[runner], shape, f"{runner}_step", among)


def table(device: torch.device) -> Results:
    for runner, (name, step) in product(RELEASES, STEPS.items()):
        yield _race(name, device, PEERS + OURS, runner=runner, **step)


def traffic(device: torch.device) -> Results:
    for runner, (name, kind) in product(RELEASES, TRAFFIC.items()):
        yield _race(name, device, PEERS + OURS, runner=runner, churn=1 / 300, **kind)


def sweep(device: torch.device) -> Results:
    steps = {name: step for name, step in STEPS.items() if name not in ("default", "drafts")}
    steps |= {f"top-k {k}": {"mix": [_CHAT | {"top_k": k}]} for k in (1, 20, 150, 1024, 5000)}
    steps["top-p 0.3"] = {"mix": [_TOP_P | {"top_p": 0.3}]}
    sizes = ((1, False), (16, True), (128, False), (1024, True))
    for runner, (requests, flat), (name, step) in product(RELEASES, sizes, steps.items()):
        shape = {"runner": runner, "requests": requests, "flat": flat}
        yield _race(f"sweep, {name}", device, (PEERS[1], *OURS), **shape, **step)


def mask(device: torch.device) -> Results:
    yield fixes.of_workload("v1_grammar_mask", device, who="kernels")


def cpu(device: torch.device) -> Results:
    shape, among = {"runner": "v1", **_SHAPE, "requests": 16}, ("vllm-ascend", "torch")
    yield race("cpu", partial(_work, [_CHAT]), device, RELEASES["v1"], shape, "v1_step", among)


def _speedup(least: float, name: str, ours: str, *peers: str) -> Target:
    """A batch that we hand back to the release is not this feature's to time, and is left out."""

    def figures(results: list[Result]) -> Iterator[float]:
        for result in results:
            if result["benchmark"].partition(",")[0] == name and not result[ours]["fell_back"]:
                yield min(cost(result[peer]) for peer in peers) / cost(result[ours])

    return Target(f"{name}, {ours} over {' and '.join(peers)}", least, figures)


def _memory(ours: str, most: int) -> Target:
    def figures(results: list[Result]) -> list[float]:
        return [most / r[ours]["extra_mib"] for r in results if r["benchmark"] == "default"]

    return Target(f"default, {most} MiB over the extra memory of {ours}", 1, figures)


SUITES = {suite.__name__: suite for suite in (table, traffic, sweep, mask, cpu)}
_WITH_KERNELS = {"drafts": 10, "top-p": 3, "mix": 3, "temperature": 3, "logprobs": 8}
_WITH_TORCH = {"default": 12, "penalty": 12, "drafts": 8, "top-p": 2, "mix": 2, "temperature": 1}
_WITH_TORCH |= {"logprobs": 5, "cpu": 10}
TARGETS = [
    *(_speedup(10, name, "kernels", "vllm") for name in ("default", "penalty")),
    *(_speedup(40, name, "kernels", "vllm-ascend") for name in ("default", "penalty")),
    *(_speedup(least, name, "kernels", *PEERS) for name, least in _WITH_KERNELS.items()),
    *(_speedup(least, name, "torch", "vllm-ascend") for name, least in _WITH_TORCH.items()),
    *(_speedup(0.95, "sweep", ours, "vllm-ascend") for ours in OURS),
    speedup(20, "v1_grammar_mask"),
    _memory("kernels", 32),
    _memory("torch", 64),
]
