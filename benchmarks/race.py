"""Times the same work in each contender's process."""

import functools
import gc
import os
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

import ascend_patches
from ascend_patches.device.timing import synchronize
from benchmarks import gpu
from benchmarks.contenders import PEERS, Contender
from benchmarks.targets import Result, cost

MIB = 1 << 20
# Our bookkeeping of once in 16 steps must fall inside each turn. A slow step ends a turn early.
_STEPS_A_TURN, _SECONDS_A_TURN = 16, 0.1
_TOY = {"requests": 2, "history": 40, "prompt": 32, "output": 8, "vocab": 5120}


class Work(NamedTuple):
    step: Callable[[], object]
    # What a server does between two steps. It is not timed.
    between: Callable[[], object] = lambda: None
    # Runs before any timing. Its "answer" must be the same for every contender.
    check: Callable[[], dict[str, Any]] = dict


def sized(device: torch.device, **shape: Any) -> dict[str, Any]:
    """With no GPU, kernels run in the interpreter: enough to see that a benchmark works."""
    most = _TOY if device.type == "cpu" else {}
    return {key: min(size, most[key]) if key in most else size for key, size in shape.items()}


def race(
    name: str,
    make: Callable[..., Work],
    device: torch.device,
    release: str,
    shape: dict[str, Any],
    patch: str | None,
    among: Iterable[str] = (*PEERS, "kernels"),
) -> Result:
    """Time `make(device, **shape)`. The work must reach `patch`, where that is on."""
    contenders = {who: Contender(who, release, device.type) for who in among}
    work = functools.partial(make, device, **shape)
    ready = {who: c.submit(_prepare, who, work, patch) for who, c in contenders.items()}
    figures = {who: future.result() for who, future in ready.items()}
    if answers := {who: own.pop("answer") for who, own in figures.items() if "answer" in own}:
        _compare(answers)
    # One at a time, and in turns, since a host's speed drifts.
    turns = [
        {who: c.submit(_turn, who, device).result() for who, c in contenders.items()}
        for _ in range(5 if device.type == "cuda" else 1)
    ]
    for who, own in figures.items():
        own |= {k: round(statistics.median(t[who][k] for t in turns), 1) for k in turns[0][who]}
    fastest_peer = min(cost(own) for who, own in figures.items() if who in PEERS)
    speedup = fastest_peer / cost(next(own for who, own in figures.items() if who not in PEERS))
    cells = (
        f"{who} {own['host']:.0f}|{own['device']:.0f}"
        + " (fell back)" * (who not in PEERS and own.get("fell_back", False))
        for who, own in figures.items()
    )
    print(name, *shape.values(), f" {speedup:.2f}x ", *cells, flush=True)
    return {"benchmark": name, **shape, "speedup": round(speedup, 2), **figures}


def _compare(answers: dict[str, Any]) -> None:
    first, expected = answers.popitem()
    tolerance = {"rtol": 0.02, "atol": 0.05} if expected.dtype == "float16" else {}
    for who, answer in answers.items():
        message = f"{who} and {first} give different answers"
        torch.testing.assert_close(answer, expected, msg=message, **tolerance)


# The rest runs in a contender's process.
_prepared: dict[str, Work] = {}


def _prepare(who: str, make: Callable[[], Work], patch: str | None) -> dict[str, Any]:
    _prepared.pop(who, None)
    torch.manual_seed(0)
    before, calls = mebibytes_on_device(), _calls_of(patch)
    with gpu.npu_names():
        work = _prepared[who] = make()
    figures = work.check()
    for _ in range(2):
        _between(work)
        work.step()
    if patch and who not in PEERS and _calls_of(patch) == calls:
        raise AssertionError(f"the work does not reach {patch}")
    return figures | {"kept_mib": round(mebibytes_on_device() - before, 1)}


def _calls_of(patch: str | None) -> int:
    return sum(record.calls for record in ascend_patches.status() if record.id == patch)


def mebibytes_on_device() -> float:
    gc.collect()
    return torch.cuda.memory_allocated() / MIB


def _between(work: Work) -> None:
    with gpu.npu_names():
        work.between()


def _turn(who: str, device: torch.device) -> dict[str, float]:
    """Microseconds a step. The host's are a mean, since a server pays for every step."""
    work, hosts, cores = _prepared[who], [], os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})  # the same for every contender, since cores differ
    end = time.perf_counter() + _SECONDS_A_TURN
    while not hosts or (len(hosts) < _STEPS_A_TURN and time.perf_counter() < end):
        _between(work)
        started = time.perf_counter()
        work.step()
        hosts.append(time.perf_counter() - started)
    os.sched_setaffinity(0, cores)
    host = statistics.mean(hosts) * 1e6
    synchronize(device)
    return {"host": host, **(_on_device(work, host) if device.type == "cuda" else {"device": 0})}


@functools.cache
def cache_filler() -> torch.Tensor:
    return torch.empty(1 << 26, dtype=torch.int32, device="cuda")


def _on_device(work: Work, host: float) -> dict[str, float]:
    """One step between events, with a cold cache."""
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    _between(work)
    # Keeps the device busy while the host queues the step, as a model's forward pass does.
    torch.cuda._sleep(int(min(3 * host + 1000, 30_000) * 2000))
    cache_filler().zero_()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    begin.record()
    work.step()
    end.record()
    end.synchronize()
    extra = (torch.cuda.max_memory_allocated() - before) / MIB
    return {"device": begin.elapsed_time(end) * 1e3, "extra_mib": extra}
