"""What the benchmarks share: real text, our patches on a peer's classes, and the clock."""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ascend_patches.core import runtime
from ascend_patches.core.facts import Facts, base_release
from ascend_patches.core.gates import targets_of
from ascend_patches.core.profiles import PROFILES
from ascend_patches.core.registry import loader
from ascend_patches.patching.binding import Binding
from benchmarks.peers import FOLDER, Peer

# Our once-in-16-steps bookkeeping must fall inside every average.
BLOCK = 16


@functools.cache
def text(vocab: int) -> np.ndarray[Any, Any]:
    """A vocabulary that no tokeniser has, in a run with no GPU, gets ids folded into it."""
    texts = np.load(FOLDER / "text.npz")
    return texts.get(str(vocab), texts["32000"]) % vocab


def passages(count: int, length: int, vocab: int) -> list[np.ndarray[Any, Any]]:
    ids = text(vocab)
    starts = np.random.default_rng(0).integers(len(ids) - length, size=count)
    return [ids[start : start + length] for start in starts]


def patch(peer: Peer, vllm: str, *ids: str) -> None:
    """Bind patches to what a peer has loaded, just as the patch layer would."""
    config = SimpleNamespace(model_config=SimpleNamespace(dtype=torch.float32))
    stub: Any = SimpleNamespace(vllm=SimpleNamespace(_current_vllm_config=config))
    sys.modules.update({**peer.modules, "vllm.config": stub})
    facts = Facts(base_release(vllm, "vLLM"), PROFILES["cuda"])
    for entry in loader.load():
        for target in targets_of(entry, facts) if entry.id in ids else ():
            owner: Any = peer.modules.get(target.symbol.module)
            for name in target.symbol.path.split("."):
                owner = getattr(owner, "__dict__", {}).get(name)
            if owner is not None:
                Binding(entry.id, target).bind()


@dataclass(frozen=True)
class Timing:
    """Microseconds a step. A server overlaps host and device, so it pays the larger."""

    host: float
    device: float
    # The host's time when it has just waited for the device, and its own caches are cold.
    cold_host: float

    @property
    def step(self) -> float:
        return max(self.host, self.device)


@functools.cache
def _cache_filler() -> torch.Tensor:
    return torch.empty(1 << 26, dtype=torch.int32, device="cuda")


def _host_time(step: Callable[[], object]) -> float:
    started = time.perf_counter()
    step()
    return (time.perf_counter() - started) * 1e6


def _device_time(step: Callable[[], object], lead: float) -> tuple[float, float]:
    """Time a step between events, with a cold cache. Also return the host's time for it."""
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    # Keeps the device busy while the host queues the step, as a model's forward pass does.
    torch.cuda._sleep(int(lead * 2000))
    _cache_filler().zero_()
    begin.record()
    host = _host_time(step)
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) * 1e3, host


def measure(
    step: Callable[[], object],
    device: torch.device,
    between: Callable[[], object] = lambda: None,
    blocks: int = 3,
    block: int = BLOCK,
    lead: float = 1000,
) -> Timing:
    """Take the median of several blocks' averages, after two warm-up steps.

    The device is kept busy for the first `lead` microseconds of the host's work.
    """
    samples = []
    if device.type == "cpu" and "triton" in runtime.profile.capabilities:
        blocks = block = 1  # the interpreter
    for _ in range(2 + blocks * block):
        between()
        samples.append(_device_time(step, lead) if device.type == "cuda" else (0, _host_time(step)))
    averages = np.reshape(samples[2:], (blocks, block, 2)).mean(1)
    on_device, host = np.median(averages, 0).round(1).tolist()
    return Timing(host, on_device, host)


def with_warm_hosts(
    timings: dict[str, Timing], steps: Mapping[str, Callable[[], object]]
) -> dict[str, Timing]:
    """Time the host's share back to back. Contenders take turns, since a host's speed drifts."""
    averages: dict[str, list[float]] = {who: [] for who in steps}
    if not torch.cuda.is_available():
        return timings
    for _ in range(5):
        for who, step in steps.items():
            averages[who].append(statistics.mean(_host_time(step) for _ in range(BLOCK)))
    return {
        who: replace(timing, host=round(statistics.median(averages[who]), 1))
        for who, timing in timings.items()
    }


def compare(name: str, shape: dict[str, int], timings: dict[str, Timing]) -> dict[str, Any]:
    peers = [timing for who, timing in timings.items() if not who.startswith("ours")]
    speedup = min(peer.step for peer in peers) / timings["ours"].step
    cells = "  ".join(
        f"{who} {t.host:.0f}|{t.device:.0f}|{t.cold_host:.0f}" for who, t in timings.items()
    )
    print(
        f"{name} {list(shape.values())}: {speedup:.2f}x  host|device|cold us: {cells}", flush=True
    )
    return {
        "benchmark": name,
        **shape,
        "speedup": round(speedup, 2),
        **{who: vars(timing) for who, timing in timings.items()},
    }


def assert_same(results: dict[str, torch.Tensor], tolerance: float = 1e-4) -> None:
    """A time counts only if every contender gave the same answer."""
    for who, result in results.items():
        torch.testing.assert_close(result, results["ours"], rtol=tolerance, atol=tolerance, msg=who)
