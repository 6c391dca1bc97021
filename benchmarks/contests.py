"""Times the fix of a sampling fault beside the released code that it fixes.

To run on a GPU, vllm-ascend's code is given CUDA's streams as `torch.npu`, and a reduction in
place of triton-ascend's `get_element`. Both sides of a comparison get the same.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl

from ascend_patches.core import runtime, settings
from ascend_patches.core.facts import Facts, base_release
from ascend_patches.core.gates import targets_of
from ascend_patches.core.profiles import PROFILES
from ascend_patches.core.registry import loader
from ascend_patches.harness import host_memory
from ascend_patches.harness.request import Request
from ascend_patches.patching.binding import Binding
from benchmarks import serving
from benchmarks.harness import measure
from benchmarks.peers import Peer
from benchmarks.targets import Results

_TEMPERATURE = 0.7


@triton.jit
def _get_element(block, index):
    chosen = tl.arange(0, block.shape[0]) == index[0]
    return tl.sum(tl.where(chosen, block, 0).to(tl.float32), axis=0).to(block.dtype)


@dataclass(frozen=True)
class Batch:
    """Steps of ordinary requests, as the drivers lay them out for unpatched vLLM."""

    device: torch.device
    count: int
    vocab: int

    def logits(self, rows: int) -> torch.Tensor:
        return 3 * torch.randn(rows, self.vocab, device=self.device)

    def v1(self, drafts: int = 0, seeded: int = 0) -> serving.V1Server:
        find = serving.v1_contenders()["vllm"]
        return serving.V1Server(self._requests(drafts, seeded), self.vocab, self.device, find)

    def v2(self, drafts: int) -> Any:
        given = (self._requests(drafts, 0), self.vocab, self.device, Peer(**serving.V2).get)
        return serving.V2Server("penalties", *given).input_batch

    def by_slot(self) -> tuple[torch.Tensor, torch.Tensor]:
        """V2's temperatures and seeds."""
        seeds = torch.arange(self.count, device=self.device)
        return torch.full_like(seeds, _TEMPERATURE, dtype=torch.float32), seeds

    def _requests(self, drafts: int, seeded: int) -> list[Request]:
        request = Request([1], [2], [3] * drafts, temperature=_TEMPERATURE, top_k=20, top_p=0.9)
        return [replace(request, seed=n if n < seeded else None) for n in range(self.count)]


class Release:
    """One vllm-ascend release. Calls look their function up anew, so they see a patch."""

    def __init__(self, version: str, device: torch.device, **names: Any) -> None:
        streams = torch.get_device_module(device)
        side = streams.Stream()
        self.version = version
        self.names = {
            "global_stream": lambda: side,
            "get_ascend_config": lambda: SimpleNamespace(enable_reduce_sample=False),
            "current_platform": SimpleNamespace(is_cpu=lambda: False),
            "num_compute_units": lambda index: 132,
            "vllm_version_is": lambda release: release == "0.26.0",
            **names,
        }
        self.peer = Peer(self.names, vllm="0.26.0", vllm_ascend=version)

    def function(self, symbol: str) -> Callable[..., Any]:
        self.peer.get(symbol)
        return lambda *args: self.peer.get(symbol)(*args)

    def bind(self, patch_id: str) -> ExitStack:
        facts = Facts(base_release("0.26", ""), PROFILES["910b"], base_release(self.version, ""))
        patches = loader.load(settings.site_registries(os.environ))
        targets = targets_of(next(patch for patch in patches if patch.id == patch_id), facts)
        targets = tuple(t for t in targets if not t.optional)
        for target in targets:
            if target.symbol.package != "triton":
                self.peer.get(str(target.symbol))
        self._make_importable()
        undo = ExitStack()
        for target in targets:
            binding = Binding(patch_id, target)
            binding.bind()
            undo.callback(binding.undo)
        return undo

    def _make_importable(self) -> None:
        """Patch files import vllm-ascend by name."""
        modules: dict[str, Any] = dict(self.peer.modules)
        for name, module in self.peer.modules.items():
            package, _, attribute = name.rpartition(".")
            setattr(modules.setdefault(package, SimpleNamespace()), attribute, module)
        helpers = SimpleNamespace(**self.names)
        modules.update({"vllm_ascend.utils": helpers, "vllm_ascend.ascend_config": helpers})
        sys.modules.update(modules)


@dataclass(frozen=True)
class Contest:
    patch: str
    work: str
    release: Release
    step: Callable[[], object]
    between: Callable[[], object] = lambda: None


def race(contest: Contest, device: torch.device) -> tuple[float, float]:
    """Microseconds without the patch and with it. They alternate, so that drift hits both."""
    on_gpu = device.type == "cuda"

    def time_it() -> float:
        return measure(contest.step, device, contest.between, 5 if on_gpu else 1, 1).step

    original, patched = [], []
    for _ in range(15 if on_gpu else 1):
        original.append(time_it())
        with contest.release.bind(contest.patch):
            patched.append(time_it())
    if not runtime.calls[contest.patch] and contest.patch != "launch_grid":
        raise SystemExit(f"the step did not reach {contest.patch}")
    return min(original), min(patched)


def suite(contests: Callable[[Batch], Iterator[Contest]]) -> Callable[[torch.device], Results]:
    def run(device: torch.device) -> Results:
        torch.manual_seed(0)
        vars(torch)["npu"] = torch.get_device_module(device)
        torch.Tensor.npu = lambda tensor: tensor.to(device)  # type: ignore[attr-defined]
        tl.get_element = _get_element
        batch = Batch(device, 256, 151_936) if device.type == "cuda" else Batch(device, 2, 64)
        for contest in contests(batch):
            with host_memory.unpinned(device):
                original, patched = race(contest, device)
            figures = {"original": original, "patched": patched}
            print(f"{contest.patch}, {contest.work}: {original / patched:.2f}x  us: {figures}")
            speed = round(original / patched, 2)
            yield {"benchmark": contest.patch, "work": contest.work, "speedup": speed, **figures}

    return run
