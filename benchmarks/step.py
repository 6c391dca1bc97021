"""The whole step, from logits to tokens, while requests join and leave."""

import statistics
from collections.abc import Callable
from contextlib import suppress
from itertools import product

import torch

from ascend_patches.harness.traffic import MIXES
from benchmarks.contenders import PEERS, RELEASES
from benchmarks.decode import MODELS
from benchmarks.step_race import race
from benchmarks.step_timing import CLIENTS, Cell
from benchmarks.targets import Result, Results, Target, cost

OURS = ("kernels", "torch")
SIZES = (1, 4, 16, 64, 256, 1024, 2048)
# `--only` narrows these.
CHOICES = {
    "runners": list(RELEASES),
    "mixes": list(MIXES),
    "contenders": [*PEERS, *OURS],
    "sizes": list(map(str, SIZES)),
}
_GOALS = ("v1", "v2", "device", "torch", "kernels calls", "torch calls")
# The kernels' speed-up over the faster peer on each runner, and in device time; torch's over
# vllm-ascend; and the most device calls.
GOALS = {
    mix: dict(zip(_GOALS, row, strict=True))
    for mix, row in {
        "chat": (8, 5, 10, 10, 4, 20),
        "penalty": (5, 3, 8, 4, 8, 45),
        "reasoning": (8, 3, 8, 3, 6, 70),
        "rollout": (5, 3, 5, 1, 6, 30),
        "api": (5, 3, 5, 2, 16, 120),
    }.items()
}
_CLIENTS_OF = {"chat": list(CLIENTS), "reasoning": ["a seed", "min_tokens"]}
_REQUESTS_AT_ONCE = 2560  # vllm-ascend's sort takes 6 MiB a row
_MISSING = (KeyError, ValueError, ZeroDivisionError)  # a contender failed, or was left out


def _among(*contenders: str) -> list[str]:
    return [who for who in contenders if who in CHOICES["contenders"]]


def _sizes(*sizes: int) -> list[int]:
    return [size for size in sizes if str(size) in CHOICES["sizes"]]


def _cells(requests: int, model: str | None = None) -> list[Cell]:
    pairs = product(CHOICES["mixes"], CHOICES["runners"])
    return [Cell(runner, mix, requests, model=model) for mix, runner in pairs]


def _speedup(
    result: Result, ours: str, *peers: str, of: Callable[[dict[str, float]], float] = cost
) -> float:
    return min(of(result[peer]) for peer in peers if peer in result) / of(result[ours])


def _device(figures: dict[str, float]) -> float:
    return figures["device"]


def _judge(result: Result, goal: str, least: float, figure: Callable[[], float]) -> str:
    """Note in the result what share of the goal it reaches, and give the table's cell."""
    try:
        reached = figure()
    except _MISSING:
        return "-"
    result.setdefault("goals", {})[goal] = round(reached / least, 3)
    return f"{reached:.1f}x" if reached >= least else f"**{reached:.2f}x** ({least:g})"


def _times(figures: dict[str, float]) -> str:
    if "error" in figures:
        return "FAILED"
    join = f" ({figures['join']:.0f})" if figures["join"] else ""
    return f"{figures['host']:.0f}{join} / {figures['device']:.0f}" + "*" * bool(
        figures["compiles"]
    )


def _calls(result: Result, who: str) -> str:
    own = result[who]
    if "error" in own:
        return "-"
    text = f"{own['calls']}" + (f"+{own['join_calls']}" if own["join_calls"] else "")
    if who in PEERS:
        return text
    most = GOALS[result["mix"]][f"{who} calls"] + own["seeded"] * (result["runner"] == "v1")
    result.setdefault("goals", {})[f"calls of {who}"] = round(most / own["calls"], 3)
    return text if own["calls"] <= most else f"**{text}** ({most})"


def _row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _header(title: str, *names: str) -> None:
    print(f"\n{title}\n")
    _row(*names)
    _row(*"-" * len(names))


def _mix_row(result: Result, among: list[str]) -> None:
    goals = GOALS[result["mix"]]
    _row(
        f"{result['runner']} {result['mix']}",
        *(_times(result[who]) for who in among),
        _judge(
            result, "kernels", goals[result["runner"]], lambda: _speedup(result, OURS[0], *PEERS)
        ),
        _judge(
            result, "device", goals["device"], lambda: _speedup(result, OURS[0], *PEERS, of=_device)
        ),
        _judge(result, "torch", goals["torch"], lambda: _speedup(result, "torch", "vllm-ascend")),
        "; ".join(_calls(result, who) for who in among),
        "; ".join(f"{result[who].get('peak_mib', 0):.0f}" for who in among),
    )


def mixes(device: torch.device) -> Results:
    among = _among(*PEERS, *OURS)
    _header(
        "256 requests. Host (our share of joins) / device microseconds. Bold misses its (target);"
        " * compiled late.",
        *("traffic", *among, "kernels", "on device", "torch", "calls+join's", "peak MiB"),
    )
    for result in race("mixes", _cells(256), among, device, steps=64):
        _mix_row(result, among)
        yield result


def _over_ascend(result: Result, who: str) -> str:
    if who in PEERS:
        return _times(result[who])
    verdict = _judge(result, f"sweep, {who}", 1, lambda: _speedup(result, who, "vllm-ascend"))
    return f"{_times(result[who])}: {verdict}"


def sweep(device: torch.device) -> Results:
    among = _among("vllm-ascend", *OURS)
    _header("Over vllm-ascend, at each size.", "traffic", *among)
    for requests in _sizes(*SIZES):
        cells, at_once = _cells(requests), _REQUESTS_AT_ONCE // requests
        steps = min(24, 16_384 // requests)
        for start in range(0, len(cells), at_once):
            for result in race("sweep", cells[start : start + at_once], among, device, steps):
                _row(
                    f"{result['runner']} {result['mix']} {requests}",
                    *(_over_ascend(result, who) for who in among),
                )
                yield result


def _bound(result: Result, base: Result, alone: Result, who: str) -> str:
    """The batch with the client may cost what the batch and the client cost apart."""
    with suppress(*_MISSING):
        most = cost(base[who]) + cost(alone[who])
        share = result.setdefault("goals", {})[f"one client, {who}"] = most / cost(result[who])
        text = f"{_times(result[who])}, {result[who]['calls']} calls"
        return f"{text} | {most:.0f}" if share >= 1 else f"**{text}** | {most:.0f}"
    return "FAILED | -"


def clients(device: torch.device) -> Results:
    among = _among(*OURS)
    _header(
        "256 requests and one more client. The bound is the batch's cost plus the client's alone.",
        *("traffic", *(name for who in among for name in (who, "bound"))),
    )
    for mix in (mix for mix in _CLIENTS_OF if mix in CHOICES["mixes"]):
        cells = [Cell(runner, mix, 256) for runner in CHOICES["runners"]]
        kinds = product(CHOICES["runners"], _CLIENTS_OF[mix], (0, 256))
        cells += [Cell(runner, mix, requests, client) for runner, client, requests in kinds]
        seen: dict[Cell, Result] = {}
        for cell, result in zip(cells, race("clients", cells, among, device, 32), strict=True):
            seen[cell] = result
            if not cell.client:
                _row(f"{cell.runner} {mix}", *(f"{_times(result[who])} | " for who in among))
            elif cell.requests:
                apart = seen[cell._replace(client=None)], seen[cell._replace(requests=0)]
                _row(
                    f"{cell.runner} {mix} + {cell.client}",
                    *(_bound(result, *apart, who) for who in among),
                )
            yield result


def _milliseconds(name: str, *figures: dict[str, float]) -> str:
    times = [own[name] for own in figures if name in own]
    return f"{statistics.median(times) / 1e3:.2f}" if times else "FAILED"


def tokens(device: torch.device) -> Results:
    among = _among(*PEERS, *OURS)
    _header(
        "Milliseconds from the start of the model's step until the host has the tokens, and in "
        "brackets the part of that which is not the model's.",
        *("model, requests", "traffic", "model alone", *among),
    )
    for model, requests in product(MODELS, _sizes(16, 256)):
        for result in race("tokens", _cells(requests, model), among, device, steps=8):
            timed = [result[who] for who in among]
            _row(
                f"{model}, {requests}",
                f"{result['runner']} {result['mix']}",
                _milliseconds("model", *timed),
                *(f"{_milliseconds('token', own)} ({_milliseconds('rest', own)})" for own in timed),
            )
            yield result


def _share_of(goal: str) -> Target:
    def shares(results: list[Result]) -> list[float]:
        return [result["goals"][goal] for result in results if goal in result.get("goals", ())]

    return Target(f"share of the target for {goal}", 1, shares)


SUITES = {suite.__name__: suite for suite in (mixes, sweep, clients, tokens)}
_FOR_EACH = ("{}", "calls of {}", "sweep, {}", "one client, {}")
TARGETS = [
    *(_share_of(goal.format(who)) for goal in _FOR_EACH for who in OURS),
    _share_of("device"),
]
