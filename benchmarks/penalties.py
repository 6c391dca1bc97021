"""Penalties in both runners: steady steps, joins, and the worst cases for time and memory."""

import functools
import gc
import time
import tracemalloc
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from ascend_patches.core import runtime
from ascend_patches.device.timing import synchronize
from ascend_patches.harness.request import Request
from benchmarks import serving
from benchmarks.harness import assert_same, compare, measure, with_warm_hosts
from benchmarks.serving import LongV1Server, Text, V1Server, V2Server, sized
from benchmarks.targets import LINEAR_GROWTH, Result, Results, Target, speedup

VOCAB = 151_936
_HEADLINE = {"requests": 256, "drafts": 3, "vocab": VOCAB, "history": 1280}
_V1 = {"requests": 256, "drafts": 0, "vocab": VOCAB, "prompt": 1024, "output": 1024}
_MIB = 1 << 20


def _strengths(_: list[int]) -> dict[str, Any]:
    return {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.3}


def _v1_text(shape: dict[str, int]) -> Text:
    count, *sizes = (shape[key] for key in ("requests", "prompt", "output", "drafts", "vocab"))
    return Text(count, *sizes, _strengths)  # type: ignore[call-arg,arg-type]


def _longest(request: Request, shape: dict[str, int]) -> Request:
    """The worst history of its length: no token of its output comes twice."""
    length = serving.LONGEST if shape["vocab"] == VOCAB else 100
    output = torch.randperm(shape["vocab"], generator=torch.Generator().manual_seed(0))
    return replace(request, output=output[: length - len(request.prompt)].tolist())


def v1_step(device: torch.device, sit_out: bool = False, **shape: int) -> Result:
    fresh = torch.randn(shape["requests"] * (shape["drafts"] + 1), shape["vocab"], device=device)
    logits, timings, results = fresh.clone(), {}, {}
    for who, find in serving.v1_contenders("triton" in runtime.profile.capabilities).items():
        text = _v1_text(shape)
        server = V1Server(text.requests, shape["vocab"], device, find)

        def advance(server: V1Server = server, text: Text = text) -> None:
            if sit_out:
                server.sit_out()
            server.schedule(text.sample(server.requests))

        advance()
        results[who] = server.serve(logits.copy_(fresh))[-64:].clone()
        # A peer's step takes up to seconds, and so does vLLM's own share of a rejoin.
        blocks = 25 if who == "ours" and not sit_out else 5
        timings[who] = measure(
            functools.partial(server.serve, logits), device, advance, blocks, 1, 0
        )
    assert_same(results)
    return compare("v1_rejoin" if sit_out else f"v1_penalties_{device.type}", shape, timings)


def v2_join(device: torch.device, joining: int, **shape: int) -> Result:
    """What the penalties pay once, when requests join."""
    shape, timings, steps = sized(device, **shape), {}, {}
    for who in ("vllm", "ours"):
        requests, find = serving.v2_text(shape, _strengths).requests, _v2_finder(who)
        steps[who] = V2Server("penalties", requests, shape["vocab"], device, find).joining(joining)
        timings[who] = measure(steps[who], device)
    return compare("v2_join", {**shape, "joining": joining}, with_warm_hosts(timings, steps))


def _v2_finder(who: str) -> Any:
    return serving.v2_contenders("penalties")[who]


def _milliseconds(step: Any, device: torch.device) -> float:
    synchronize(device)
    started = time.perf_counter()
    step()
    synchronize(device)
    return round((time.perf_counter() - started) * 1e3, 2)


def _on_device(device: torch.device) -> int:
    gc.collect()
    return torch.cuda.memory_allocated() if device.type == "cuda" else 0


def _shown(name: str, **figures: Any) -> Result:
    print(name, figures, flush=True)
    return {"benchmark": name, **figures}


def v1_memory(device: torch.device, **shape: int) -> Result:
    """MiB kept between steps: with one long request, and after all but one have finished."""
    requests = _v1_text(shape).requests
    requests[-1] = _longest(requests[-1], shape)
    server = LongV1Server(requests, shape["vocab"], device, serving.v1_contenders()["ours"])
    logits, figures = torch.randn(len(requests), shape["vocab"], device=device), {}

    def on_device() -> int:
        """vLLM's padded prompts shrink with the batch too."""
        return int(_on_device(device) - server.metadata.prompt_token_ids.nbytes)

    before = on_device()
    tracemalloc.start()
    for moment in ("held", "left"):
        server.serve(logits)
        figures[f"device_{moment}"] = round((on_device() - before) / _MIB, 2)
        figures[f"host_{moment}"] = round(tracemalloc.get_traced_memory()[0] / _MIB, 2)
        server.finish_all_but_one()
    tracemalloc.stop()
    return _shown("v1_memory", requests=shape["requests"], **figures)


def v1_slowest(device: torch.device, **shape: int) -> Result:
    """Single steps in milliseconds, from the call until the device has finished."""
    logits, figures = torch.randn(shape["requests"], shape["vocab"], device=device), {}
    for who, find in serving.v1_contenders().items():
        text = _v1_text(shape)
        count, fresh = len(text.requests), [replace(r, output=[*r.output]) for r in text.requests]
        server = LongV1Server(text.requests, shape["vocab"], device, find)

        def step(server: V1Server = server, text: Text = text) -> float:
            server.schedule(text.sample(server.requests))
            return _milliseconds(lambda: server.serve(logits), device)

        times = {"all_join": step()}
        server.replace(count - 1, _longest(fresh[-1], shape))
        times["long_joins"] = step()
        later = []
        # Enough joins for the table to fill up and be packed. A peer's steps are all alike.
        for number in range(64 if who == "ours" and device.type == "cuda" else 1):
            joining = range(number * count // 64, (number + 1) * count // 64)
            server.replace_many({n: fresh[n] for n in joining if n < count - 1})
            later.append(step())
        times["median"], times["slowest"] = sorted(later)[len(later) // 2], max(later)
        figures[who.replace("ours", "patched")] = times
    return _shown("v1_slowest", requests=shape["requests"], **figures)


def v2_long(device: torch.device, **shape: int) -> Result:
    """MiB taken at the start, and microseconds, with one long request in the batch."""
    shape, figures = sized(device, **shape), {}
    logits = torch.randn(shape["requests"] * (shape["drafts"] + 1), shape["vocab"], device=device)
    for who in ("vllm", "ours"):
        requests = serving.v2_text(shape, _strengths).requests
        requests[0] = _longest(requests[0], shape)
        before = _on_device(device)
        server = V2Server("penalties", requests, shape["vocab"], device, _v2_finder(who))
        figures[who.replace("ours", "patched")] = {
            "device": round((_on_device(device) - before) / _MIB, 1),
            "long_joins": measure(server.joining(1), device, blocks=1).step,
            "step": measure(functools.partial(server.process, logits), device, blocks=1).step,
        }
        del server
    return _shown("v2_long", requests=shape["requests"], **figures)


def headline(device: torch.device) -> Results:
    yield serving.v2_step("penalties", _strengths, device, **_HEADLINE)
    for joining in (1, 16):
        yield v2_join(device, joining, **_HEADLINE)
    for output, drafts in product((1024, 8192), (0, 3)):
        yield v1_step(device, False, **sized(device, **_V1 | {"output": output, "drafts": drafts}))


def worst_cases(device: torch.device) -> Results:
    rejoining = {"requests": 128, "prompt": 32_768, "output": 16}
    for sit_out in (False, True):
        yield v1_step(device, sit_out, **sized(device, **_V1 | rejoining))
    for requests in (256, 2560):
        shape = sized(device, **_V1 | {"requests": requests, "output": 256})
        yield v1_memory(device, **shape)
        yield v1_slowest(device, **shape)
        yield v2_long(device, **_HEADLINE | {"requests": requests, "drafts": 0})


def sweep(device: torch.device) -> Results:
    sizes = (32_000, VOCAB, 262_144), (1, 16, 128, 1024), (0, 3, 7), (128, 1280, 12_800, 128_000)
    for shape in product(*sizes):
        named = dict(zip(("vocab", "requests", "drafts", "history"), shape, strict=True))
        yield serving.v2_step("penalties", _strengths, device, **named)


def v1_sweep(device: torch.device) -> Results:
    for requests, drafts, output in product((1, 16, 256), (0, 7), (128, 12_800)):
        shape = _V1 | {"requests": requests, "drafts": drafts, "output": output}
        yield v1_step(device, False, **sized(device, **shape))


def cpu(device: torch.device) -> Results:
    yield v1_step(device, False, **_V1)


def _memory_returned(results: list[Result]) -> list[float]:
    rows = [row for row in results if row["benchmark"] == "v1_memory"]
    return [1 - r[f"{side}_left"] / r[f"{side}_held"] for r in rows for side in ("host", "device")]


SUITES = {suite.__name__: suite for suite in (headline, worst_cases, sweep, v1_sweep, cpu)}
TARGETS = [
    speedup(10, "v2_penalties", requests=256, drafts=3, history=1280),
    speedup(0.95, "v2_penalties"),
    speedup(1, "v2_join", joining=1),
    speedup(0.95, "v2_join"),
    speedup(20, "v1_penalties_cuda", requests=256, output=1024),
    speedup(20, "v1_penalties_cuda", requests=256, output=8192),
    speedup(0.95, "v1_penalties_cuda"),
    speedup(1, "v1_rejoin"),
    speedup(10, "v1_penalties_cpu"),
    Target("share of V1's memory that comes back", 0.9, _memory_returned),
    LINEAR_GROWTH,
]
