"""A whole step from logits to tokens, through each release's real sampler classes."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice, product
from typing import Any
from unittest import mock

import numpy as np
import torch

from ascend_patches.core import runtime
from ascend_patches.device.timing import median_microseconds, synchronize
from ascend_patches.features.step import batches, ops, reference
from ascend_patches.features.structured_output import ops as grammar_mask
from ascend_patches.harness.request import Request
from benchmarks import step_logits
from benchmarks.harness import BLOCK, measure, passages
from benchmarks.step_peers import contender
from benchmarks.targets import Result, Results, Target

Options = list[dict[str, Any]]
VOCAB, REQUESTS = 151_936, 256
PEERS, OURS = ("vllm", "vllm-ascend"), ("kernels", "torch")
_DEFAULT, _TOP_P = batches.DEFAULT, {"temperature": 1.0, "top_p": 0.9}
# Requests take these options in turn.
STEPS: dict[str, Options] = {
    "default": [_DEFAULT],
    "penalty": [_DEFAULT | {"repetition_penalty": 1.05}],
    "drafts": [_DEFAULT | {"drafts": [1, 2, 3]}],
    "top-p": [_TOP_P],
    "mix": [{}, _DEFAULT, _TOP_P],
    "temperature": [{"temperature": 0.7}],
    "logprobs": [_DEFAULT | {"logprobs": 5}],
    "greedy": [{}],
    "seeded": [_DEFAULT | {"seed": 1}, *[_DEFAULT] * 15],
    "joining": [_DEFAULT],  # a request is replaced before each step
}


class _Side:
    """One contender, in the middle of serving."""

    def __init__(
        self, name: str, runner: str, who: str, options: Options, logits: torch.Tensor
    ) -> None:
        count, vocab = len(logits) // Request(**options[0]).rows, logits.shape[1]
        length = 1280 if name == "penalty" and logits.is_cuda else 5
        texts = np.array(passages(count, length + 256, vocab))
        requests = [
            Request(text[: length * 4 // 5], text[length * 4 // 5 : length], **own)
            for text, own in zip(texts.tolist(), islice(cycle(options), count), strict=True)
        ]
        self.driver = contender(runner, "ours" if who in OURS else who, logits.device).driver(
            requests, vocab
        )
        self._name, self._logits = name, logits
        self._later: Iterator[Any] = cycle(texts[:, length:].T[:, :, None].tolist())
        self._in_torch = {"step", "v1_penalties", "v2_penalties"} if who == "torch" else set()

    def step(self) -> Any:
        runtime.pass_over(self._in_torch)
        return self.driver.step(self._logits)

    def between(self) -> None:
        if self._name == "penalty":
            self.driver.advance(next(self._later))
        elif self._name == "joining":
            self.driver.replace(0, replace(self.driver.requests[0]))

    def is_served_by_us(self) -> bool:
        """A time counts only if the tokens are ones that the filters keep."""
        with mock.patch.object(ops, "sample", wraps=ops.sample) as ours:
            tokens = self.step().sampled_token_ids[:3, :1].cpu().long()
        some = self.driver.requests[:3]
        rows = np.arange(len(some)) * some[0].rows
        options = batches.options_of(some, self.driver.vocab).of_rows(rows)
        kept = reference.probabilities(self._logits[rows], options, 1e-3).gather(1, tokens)
        if ours.called and self._name != "penalty" and not kept.all():
            raise AssertionError("a token is one that its request's filters drop")
        return bool(ours.called)


def _hosts(sides: dict[str, _Side], device: torch.device) -> dict[str, float]:
    """Back to back, in turns, since a host's speed drifts."""
    times: dict[str, list[float]] = {who: [] for who in sides}
    for _, (who, side) in product(range(3), sides.items()):
        synchronize(device)
        for _ in range(BLOCK // 2):
            side.between()
            started = time.perf_counter()
            side.step()
            times[who].append((time.perf_counter() - started) * 1e6)
    return {who: round(statistics.median(own), 1) for who, own in times.items()}


def _extra_mebibytes(step: Callable[[], Any]) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return round((torch.cuda.max_memory_allocated() - before) / 2**20, 1)


def compare(name: str, runner: str, options: Options, logits: torch.Tensor, *names: str) -> Result:
    sides = {who: _Side(name, runner, who, options, logits) for who in names}
    result: Result = {"benchmark": name, "runner": runner, "rows": len(logits)}
    for who, side in sides.items():
        stepped_aside = who in OURS and not side.is_served_by_us()
        timing = measure(side.step, logits.device, side.between, block=3, lead=5000)
        result[who] = {"host": timing.host, "device": timing.device, "stepped_aside": stepped_aside}
    for who, host in _hosts(sides, logits.device).items() if logits.is_cuda else ():
        result[who] |= {"host": host, "mebibytes": _extra_mebibytes(sides[who].step)}
    # V2's kernels read host memory, which must outlive them.
    synchronize(logits.device)
    return _shown(result)


def _shown(result: Result) -> Result:
    cells = (
        f"{who} {own['host']:.0f}|{own['device']:.0f}{' (aside)' * own.get('stepped_aside', 0)}"
        for who in (*PEERS, *OURS)
        if (own := result.get(who))
    )
    print(
        f"{result['runner']} {result['benchmark']} x{result['rows']}:", *cells, sep="  ", flush=True
    )
    return result


def table(device: torch.device) -> Results:
    # The peers' V2 kernels do not run in the interpreter.
    count, vocab, names = (
        (REQUESTS, VOCAB, PEERS + OURS) if device.type == "cuda" else (2, 256, OURS)
    )
    runners = ("v1", "v2") if device.type == "cuda" else ("v1",)
    for runner, (name, options) in product(runners, STEPS.items()):
        logits = step_logits.real(count * Request(**options[0]).rows, vocab, device)
        yield compare(name, runner, options, logits, *names)


def sweep(device: torch.device) -> Results:
    steps = {
        name: STEPS[name]
        for name in ("top-p", "mix", "temperature", "logprobs", "greedy", "seeded")
    }
    steps |= {f"top-k {k}": [_DEFAULT | {"top_k": k}] for k in (1, 20, 150, 1024, 5000)}
    steps["top-p 0.3"] = [_TOP_P | {"top_p": 0.3}]
    sizes = ((1, "real"), (16, "flat"), (128, "real"), (512, "flat"), (2048, "real"))
    for number, (count, shape) in enumerate(sizes if device.type == "cuda" else ()):
        logits = step_logits.real(count, VOCAB, device)
        logits = torch.randn_like(logits) / 8 if shape == "flat" else logits
        for runner, (name, options) in product(("v1", "v2")[: 2 - number // 4], steps.items()):
            yield compare(f"sweep, {name}, {shape}", runner, options, logits, PEERS[1], *OURS)


def mask(device: torch.device) -> Results:
    """Until the device has finished. vllm-ascend's time is for its copies and casts alone."""
    for count in (1, 16, REQUESTS) if device.type == "cuda" else (1,):
        logits = step_logits.real(count, VOCAB, device)
        bits = np.random.default_rng(0).integers(-(2**31), 2**31, (count, VOCAB // 32), np.int32)
        steps = {
            "vllm-ascend": partial(_to_the_host_and_back, logits),
            "torch": partial(grammar_mask.apply, logits, bits, list(range(count))),
        }
        times = {
            who: {"host": 0, "device": median_microseconds(s, device)} for who, s in steps.items()
        }
        name = "mask" if count == REQUESTS else "sweep, mask"
        yield _shown({"benchmark": name, "runner": "v1", "rows": count, **times})


def _to_the_host_and_back(logits: torch.Tensor) -> None:
    logits.cpu().float().to(logits.device).to(logits.dtype)


def cpu(device: torch.device) -> Results:
    logits = step_logits.real(16, VOCAB, device)
    yield compare("cpu", "v1", STEPS["default"], logits, "vllm-ascend", "torch")


def _speedup(least: float, name: str, ours: str, *peers: str) -> Target:
    """A batch from which we step aside is not this feature's to time, and is left out."""

    def figures(results: list[Result]) -> Iterator[float]:
        for result in results:
            if result["benchmark"].startswith(name) and ours in result:
                own, *theirs = (max(result[w]["host"], result[w]["device"]) for w in (ours, *peers))
                if not result[ours].get("stepped_aside"):
                    yield min(theirs) / own

    return Target(f"{name}, {ours} over {' and '.join(peers)}", least, figures)


def _memory(ours: str, most: int) -> Target:
    def figures(results: list[Result]) -> list[float]:
        return [most / r[ours]["mebibytes"] for r in results if r["benchmark"] == "default"]

    return Target(f"default, {most} MiB over the extra memory of {ours}", 1, figures)


SUITES = {"table": table, "sweep": sweep, "mask": mask, "cpu": cpu}
_WITH_KERNELS = {"drafts": 10, "top-p": 3, "mix": 3, "temperature": 3, "logprobs": 8}
_WITH_TORCH = {"default": 12, "penalty": 12, "drafts": 8, "top-p": 2, "mix": 2, "temperature": 1}
_WITH_TORCH |= {"logprobs": 5, "mask": 20, "cpu": 10}
TARGETS = [
    *(_speedup(10, name, "kernels", "vllm") for name in ("default", "penalty")),
    *(_speedup(40, name, "kernels", "vllm-ascend") for name in ("default", "penalty")),
    *(_speedup(least, name, "kernels", *PEERS) for name, least in _WITH_KERNELS.items()),
    *(_speedup(least, name, "torch", "vllm-ascend") for name, least in _WITH_TORCH.items()),
    *(_speedup(0.95, "sweep", ours, "vllm-ascend") for ours in OURS),
    _memory("kernels", 32),
    _memory("torch", 64),
]
