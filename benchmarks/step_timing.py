"""One contender's steps in one kind of traffic. All of this runs in the contender's process."""

import gc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import triton

import ascend_patches
from ascend_patches.device.timing import synchronize
from ascend_patches.harness.own_time import OwnTime
from ascend_patches.harness.request import Request
from ascend_patches.harness.traffic import MIXES, PROMPT, Options, Traffic
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.harness.v2 import V2Driver
from benchmarks import calls, decode, gpu, step_logits
from benchmarks.contenders import PEERS
from benchmarks.race import MIB, cache_filler
from benchmarks.traffic import VOCAB, text

Samples = dict[str, list[float]]  # a figure of each step
TOY = {"requests": 2, "prompt": 32, "vocab": 5120}
_CYCLES_A_MICROSECOND = 2000
# What one more client sends, beside the options of the mix.
CLIENTS: dict[str, Options] = {
    "a seed": {"seed": 7},
    "a seed, no top-k": {"seed": 7, "top_k": None},
    "top-k 161": {"top_k": 161},
    "top-k 5,000": {"top_k": 5000},
    "top-p 0.01 alone": {"top_k": None, "top_p": 0.01},
    "20 logprobs": {"logprobs": 20},
    "a bias": {"logit_bias": dict.fromkeys(range(100, 110), 2.0)},
    "min_tokens": {"min_tokens": 1000, "stop_token_ids": [2, 3]},
}


class Cell(NamedTuple):
    runner: str
    mix: str
    requests: int
    client: str | None = None
    model: str | None = None  # whose decode step the sampler follows


class _Run:
    def __init__(self, who: str, cell: Cell, device: torch.device) -> None:
        self.device, self.host = device, 0.0
        full = {"requests": cell.requests, "prompt": PROMPT, "vocab": VOCAB}
        size = full if device.type == "cuda" else {k: min(n, TOY[k]) for k, n in full.items()}
        mix, vocab = MIXES[cell.mix], size["vocab"]
        client = {**mix.options[0], **CLIENTS[cell.client]} if cell.client else None
        kind, patch = V1Driver if cell.runner == "v1" else V2Driver, f"{cell.runner}_step"
        pool = step_logits.real(vocab, device)
        torch.manual_seed(0)
        with gpu.npu_names():
            self.traffic = Traffic(
                kind, mix, size["requests"], pool, text(vocab), size["prompt"], client
            )
        before = _calls_of(patch)
        self.traffic.warm_up()
        if who not in PEERS:
            if _calls_of(patch) == before:
                raise AssertionError(f"the work does not reach {patch}")
            self._check_tokens()
        if device.type == "cuda":
            cache_filler()  # or it would count as a step's memory
        self.own = OwnTime()
        self.counts = self._count_calls()
        self.forward: Callable[[], object] | None = None
        if cell.model:
            rows = len(self.traffic.logits)
            self.forward = decode.step(cell.model, size["requests"], rows, vocab, device)
            self.forward()
        synchronize(device)

    def _check_tokens(self) -> None:
        self.traffic.join(self.traffic.next_step())
        requests = self.traffic.requests[-20:]
        firsts = self.traffic.logits[:: requests[0].rows][-20:].float().clone()
        tokens = self.traffic.step().sampled_token_ids[-20:, 0].tolist()
        if not all(map(_may_draw, requests, firsts, tokens)):
            raise AssertionError("a token is one that its request's filters drop")

    def _count_calls(self) -> dict[str, int]:
        """The most that follow the join of any kind of request, and the most that we add to one."""
        traffic, seen = self.traffic, list[bool]()

        def note() -> Any:
            seen.append(self.own.is_ours)
            return nullcontext()

        joins, steps = [], []
        for options in traffic.kinds():
            joiners = traffic.next_step_with(options)
            with calls.each_inside(note, self.device):
                self.own.seconds_in(traffic.join, joiners)
                joins.append(sum(seen))
                seen.clear()
                traffic.step()
                steps.append((len(seen), sum(r.seed is not None for r in traffic.requests)))
                seen.clear()
        step_calls, seeded = max(steps)
        return {"calls": step_calls, "seeded": seeded, "join_calls": max(joins)}

    def on_host(self) -> dict[str, float]:
        joiners = self.traffic.next_step()
        started = time.perf_counter()
        added = self.own.seconds_in(self.traffic.join, joiners)
        whole = time.perf_counter() - started
        synchronize(self.device)
        started = time.perf_counter()
        self.traffic.step()
        self.host = (time.perf_counter() - started) * 1e6
        return {"host": self.host + added * 1e6, "join": added * 1e6, "whole_join": whole * 1e6}

    def on_device(self) -> dict[str, float]:
        """Between events, with a cold cache."""
        spans: list[tuple[Any, Any]] = []

        @contextmanager
        def span(lead: float, is_cold: bool = False) -> Iterator[None]:
            begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            # Keeps the device busy while the host queues the work, as a forward pass does.
            torch.cuda._sleep(int(lead * _CYCLES_A_MICROSECOND))
            if is_cold:
                cache_filler().zero_()
            begin.record()
            yield
            end.record()
            spans.append((begin, end))

        def ours_alone() -> Any:
            return span(300) if self.own.is_ours else nullcontext()

        joiners, adds_calls = self.traffic.next_step(), self.counts["join_calls"]
        with calls.each_inside(ours_alone, self.device) if adds_calls else nullcontext():
            self.own.seconds_in(self.traffic.join, joiners)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with span(min(2 * self.host + 1000, 20_000), is_cold=True):
            self.traffic.step()
        synchronize(self.device)
        return {
            "device": sum(begin.elapsed_time(end) for begin, end in spans) * 1e3,
            "peak_mib": (torch.cuda.max_memory_allocated() - before) / MIB,
        }

    def after_the_model(self) -> dict[str, float]:
        """From the model's start until the host has the tokens.

        The model's own time drifts by more than a sampler takes, so each step also gives the rest.
        """
        assert self.forward
        added = self.own.seconds_in(self.traffic.join, self.traffic.next_step())
        synchronize(self.device)
        on_gpu = self.device.type == "cuda"
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(2 * on_gpu)]
        started = time.perf_counter()
        for mark in marks[:1]:
            mark.record()
        self.forward()
        for mark in marks[1:]:
            mark.record()
        self.traffic.step().sampled_token_ids.cpu()
        token = (time.perf_counter() - started + added) * 1e6
        model = marks[0].elapsed_time(marks[1]) * 1e3 if on_gpu else 0
        return {"token": token, "rest": token - model}

    def model_alone(self) -> dict[str, float]:
        assert self.forward
        started = time.perf_counter()
        self.forward()
        synchronize(self.device)
        return {"model": (time.perf_counter() - started) * 1e6}


def _calls_of(patch: str) -> int:
    """A step that the patch leaves to the release is timed as it is."""
    records = [record for record in ascend_patches.status() if record.id == patch]
    return sum(record.calls + sum(record.handed_back.values()) for record in records)


def _may_draw(request: Request, logits: torch.Tensor, token: int) -> bool:
    """A loose test, which any order among ties passes."""
    if request.penalties != Request().penalties or request.logit_bias or request.min_tokens:
        return 0 <= token < len(logits)
    better = logits > logits[token]
    if not request.temperature:
        return not better.any()
    mass = (logits / request.temperature).softmax(0)[better].sum()
    top_k, top_p = request.top_k or len(logits), request.top_p or 1
    return bool(better.sum() < top_k and mass < top_p + 0.01)


_runs: dict[Cell, _Run] = {}


def prepare(who: str, cell: Cell, device: torch.device) -> dict[str, int]:
    if cell not in _runs:
        _runs[cell] = _Run(who, cell, device)
        _free_the_cache()
    return _runs[cell].counts


def turn(cell: Cell, steps: int) -> Samples:
    """Take `steps` on the host's clock, and a quarter as many on the device's."""
    run, samples, compiled = _runs[cell], Samples(), list[object]()
    first, second = (
        (run.after_the_model, run.model_alone) if cell.model else (run.on_host, run.on_device)
    )
    fewer = -(-steps // 4) if cell.model or run.device.type == "cuda" else 0
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})  # the same for every contender, since cores differ
    triton.knobs.runtime.jit_cache_hook = lambda **_: compiled.append(None)
    try:
        run.on_host()  # gets back the memory that was left to the others
        for measure in [first] * steps + [second] * fewer:
            # A server pays for a compile once, so such a step is taken again, and noted.
            for _ in range(3):
                before, figures = len(compiled), measure()
                if len(compiled) == before:
                    break
            for name, figure in figures.items():
                samples.setdefault(name, []).append(figure)
    finally:
        triton.knobs.runtime.jit_cache_hook = None
        os.sched_setaffinity(0, cores)
    return samples | {"compiles": [len(compiled)]}


def forget(cell: Cell) -> None:
    _runs.pop(cell, None)
    if not _runs:
        decode.forget()
        gc.collect()
    _free_the_cache()


def _free_the_cache() -> None:
    """The contenders share one GPU."""
    torch.cuda.empty_cache()
