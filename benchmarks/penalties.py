"""Penalties in both runners: steady steps, joins, and the worst cases for time and memory."""

import statistics
import time
import tracemalloc
from functools import partial
from itertools import product
from typing import Any

import torch

from ascend_patches.device.timing import synchronize
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1DraftDriver, V1Driver
from ascend_patches.harness.v2 import V2Driver
from benchmarks import edits, gpu
from benchmarks.contenders import PEERS, RELEASES, Contender
from benchmarks.race import MIB, Work, mebibytes_on_device, race, sized
from benchmarks.targets import LINEAR_GROWTH, Result, Results, Target, speedup
from benchmarks.traffic import VOCAB, VOCABULARIES, passages

_MIX = [{"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.3}]
_V1 = {"requests": 256, "drafts": 0, "vocab": VOCAB, "prompt": 1024, "output": 1024}
_V2 = {"requests": 256, "drafts": 3, "vocab": VOCAB, "history": 1280}


class _PenaltiesAlone(V2Driver):
    state_class = "vllm.v1.worker.gpu.sample.penalties:PenaltiesState"


def _lengthen(request: Request, vocab: int) -> Request:
    """Give it the worst history of 128,000 tokens: no token of its output comes twice."""
    output = torch.randperm(vocab, generator=torch.Generator().manual_seed(0))
    request.output = output[: 128_000 - len(request.prompt)].tolist()
    return request


def _v1_step(device: torch.device, **shape: int) -> Work:
    traffic = passages(_MIX, **shape)
    driver, count = traffic.driver(V1Driver, device), shape["requests"]

    def both_samplers(logits: torch.Tensor) -> None:
        V1DraftDriver.process(driver, logits[:-count])
        driver.process(logits[-count:])

    return edits.work(traffic, driver, both_samplers)


def _v1_rejoin(device: torch.device, **shape: int) -> Work:
    """Every request leaves the batch and comes back, as under pipeline parallelism."""
    traffic = passages(_MIX, **shape)
    driver = traffic.driver(V1Driver, device)

    def between() -> None:
        for state in driver.states:
            driver.batch.remove_request(state.req_id)
        for state in driver.states:
            driver.batch.add_request(state)
        traffic.advance(driver)

    return edits.work(traffic, driver, driver.process)._replace(between=between)


def _v2_work(device: torch.device, joining: int = 0, long: bool = False, **shape: int) -> Work:
    """A step, or else what the penalties pay once when the first `joining` requests join."""
    traffic = edits.with_history(_MIX, **shape)
    if long:
        _lengthen(traffic.requests[0], shape["vocab"])
    driver = traffic.driver(_PenaltiesAlone, device)
    slots = driver.input_batch.idx_mapping_np[:joining].tolist()
    joiners = list(zip(slots, map(driver.params_of, driver.requests), strict=False))

    def join() -> None:
        for slot, params in joiners:
            driver.sampler.add_request(slot, params)
        driver.sampler.apply_staged_writes()

    return Work(join) if joining else edits.work(traffic, driver, driver.process)


def _v1_memory(device: torch.device, **shape: int) -> dict[str, float]:
    """MiB kept between steps: with one long request, and after all but one have finished."""
    traffic = passages(_MIX, **shape)
    _lengthen(traffic.requests[-1], shape["vocab"])
    with gpu.npu_names():
        driver = traffic.driver(V1Driver, device)
    logits = torch.randn(shape["requests"], shape["vocab"], device=device)

    def on_device() -> float:
        """vLLM's padded prompts shrink with the batch too."""
        return mebibytes_on_device() - driver.metadata.prompt_token_ids.nbytes / MIB

    def after_a_step(moment: str) -> dict[str, float]:
        driver.process(logits[: len(driver.requests)])
        host = tracemalloc.get_traced_memory()[0] / MIB
        return {f"device_{moment}": on_device() - before, f"host_{moment}": host}

    before = on_device()
    tracemalloc.start()
    figures = after_a_step("held")
    # `finish` would make the step's metadata again for each of them.
    for name in driver.batch.req_ids[2:]:
        driver.batch.remove_request(name)
    driver.finish(1)
    figures |= after_a_step("left")
    tracemalloc.stop()
    return {name: round(figure, 2) for name, figure in figures.items()}


def _v1_slowest(device: torch.device, steps: int, **shape: int) -> dict[str, float]:
    """Single steps in milliseconds, from the call until the device has finished."""
    traffic, count = passages(_MIX, **shape), shape["requests"]
    long = _lengthen(traffic.new_request(0), shape["vocab"])
    with gpu.npu_names():
        driver = V1Driver(traffic.requests, shape["vocab"], device, max_length=130_000)
    logits = torch.randn(count, shape["vocab"], device=device)

    def step_after(joiners: dict[int, Request]) -> float:
        driver.replace_all(joiners)
        traffic.advance(driver)
        synchronize(device)
        started = time.perf_counter()
        driver.process(logits)
        synchronize(device)
        return round((time.perf_counter() - started) * 1e3, 2)

    times = {"all_join": step_after({}), "long_joins": step_after({0: long})}
    later = [
        step_after({index: traffic.new_request(index) for index in range(1 + step, count, 64)})
        for step in range(steps)
    ]
    return times | {"median": statistics.median(later), "slowest": max(later)}


def _v1(device: torch.device, name: str = "v1_penalties", **shape: int) -> Result:
    make = _v1_rejoin if name == "v1_rejoin" else _v1_step
    return race(name, make, device, RELEASES["v1"], sized(device, **_V1 | shape), "v1_penalties")


def _v2(device: torch.device, name: str = "v2_penalties", **shape: int) -> Result:
    counted = None if shape.get("joining") else "v2_penalties"  # a join is no call
    return race(name, _v2_work, device, RELEASES["v2"], sized(device, **_V2 | shape), counted)


def _alone(name: str, who: str, measure: Any, device: torch.device, requests: int) -> Result:
    shape = sized(device, **_V1 | {"requests": requests, "output": 256})
    contender = Contender(who, RELEASES["v1"], device.type)
    figures = contender.submit(partial(measure, device, **shape)).result()
    print(name, who, shape["requests"], figures, flush=True)
    return {"benchmark": name, "who": who, **shape, **figures}


def headline(device: torch.device) -> Results:
    yield _v2(device)
    for joining in (1, 16):
        yield _v2(device, "v2_join", joining=joining)
    for output, drafts in product((1024, 8192), (0, 3)):
        yield _v1(device, output=output, drafts=drafts)


def worst_cases(device: torch.device) -> Results:
    for name in ("v1_penalties", "v1_rejoin"):
        yield _v1(device, name, requests=128, prompt=32_768, output=16)
    for requests in (256, 2560):
        yield _alone("v1_memory", "kernels", _v1_memory, device, requests)
        for who in (*PEERS, "kernels"):
            # Enough joins for our table to fill up and be packed. A peer's steps are all alike.
            steps = 64 if who == "kernels" and device.type == "cuda" else 1
            yield _alone("v1_slowest", who, partial(_v1_slowest, steps=steps), device, requests)
        for name, joining in (("v2_long", 0), ("v2_long_joins", 1)):
            yield _v2(device, name, requests=requests, drafts=0, long=True, joining=joining)


def sweep(device: torch.device) -> Results:
    sizes = (128, 1280, 12_800, 128_000), (1, 16, 128, 1024), (0, 3, 7), VOCABULARIES
    for history, requests, drafts, vocab in product(*sizes):
        yield _v2(device, requests=requests, drafts=drafts, vocab=vocab, history=history)


def v1_sweep(device: torch.device) -> Results:
    for requests, drafts, output in product((1, 16, 256), (0, 7), (128, 12_800)):
        yield _v1(device, requests=requests, drafts=drafts, output=output)


def cpu(device: torch.device) -> Results:
    # vllm-ascend's penalties are Triton kernels.
    among = ("vllm", "torch")
    yield race("v1_penalties_cpu", _v1_step, device, RELEASES["v1"], _V1, "v1_penalties", among)


def _memory_returned(results: list[Result]) -> list[float]:
    rows = [row for row in results if row["benchmark"] == "v1_memory"]
    return [1 - r[f"{side}_left"] / r[f"{side}_held"] for r in rows for side in ("host", "device")]


SUITES = {suite.__name__: suite for suite in (headline, worst_cases, sweep, v1_sweep, cpu)}
TARGETS = [
    speedup(10, "v2_penalties", requests=256, drafts=3, history=1280),
    speedup(0.95, "v2_penalties"),
    speedup(1, "v2_join", joining=1),
    speedup(0.95, "v2_join"),
    speedup(20, "v1_penalties", requests=256, output=1024),
    speedup(20, "v1_penalties", requests=256, output=8192),
    speedup(0.95, "v1_penalties"),
    speedup(1, "v1_rejoin"),
    speedup(10, "v1_penalties_cpu"),
    Target("share of V1's memory that comes back", 0.9, _memory_returned),
    LINEAR_GROWTH,
]
