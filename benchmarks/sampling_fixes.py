"""Times each patch of a sampling fault beside the released code that it mends.

    python -m benchmarks.sampling_fixes                # on a CUDA GPU; exits 1 below 0.95x
    python -m benchmarks.sampling_fixes --device cpu   # tiny sizes, only to see that it runs

To run on a GPU, vllm-ascend's code is given CUDA's streams as `torch.npu`, and a reduction in
place of triton-ascend's `get_element`. Both sides of a comparison get the same.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

import triton
import triton.language as tl

from ascend_patches.core import runtime, settings
from ascend_patches.core.binding import Binding
from ascend_patches.core.facts import Facts, base_release
from ascend_patches.core.gates import targets_of
from ascend_patches.core.registry import loader
from ascend_patches.device.profiles import PROFILES
from benchmarks.harness import measure
from benchmarks.peers import Peer

TARGET = 0.95
DRAFTS = 3
V1_SAMPLER = "vllm_ascend.sample.sampler"
V1_REJECTION = "vllm_ascend.sample.rejection_sampler"
TOP_K_TOP_P = "vllm.v1.sample.ops.topk_topp_sampler"
TOP_K_TOP_P_KERNEL = "vllm.v1.sample.ops.topk_topp_triton"


@triton.jit
def _get_element(block, index):
    chosen = tl.arange(0, block.shape[0]) == index[0]
    return tl.sum(tl.where(chosen, block, 0).to(tl.float32), axis=0).to(block.dtype)


@dataclass(frozen=True)
class Size:
    device: torch.device
    requests: int
    vocab: int

    def logits(self, rows: int) -> torch.Tensor:
        return 3 * torch.randn(rows, self.vocab, device=self.device)

    def full(self, count: int, value: float, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.full((count,), value, dtype=dtype, device=self.device)

    def ints(self, count: int) -> torch.Tensor:
        return torch.arange(count, dtype=torch.int32, device=self.device)

    def generators(self, count: int) -> dict[int, torch.Generator]:
        return {row: torch.Generator(self.device).manual_seed(row) for row in range(count)}


class Release:
    """One vllm-ascend release. Calls look their function up anew, so they see a patch."""

    def __init__(self, version: str, size: Size, **names: Any) -> None:
        streams = torch.get_device_module(size.device)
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
    # False where Ascend cannot run the original at all.
    has_target: bool = True


def launch_grid(size: Size) -> Iterator[Contest]:
    release = Release("0.26.0rc1", size)
    sample = release.function("vllm_ascend.worker.v2.sample.gumbel:gumbel_sample")

    def contest(rows: int, how: str) -> Contest:
        slots = size.ints(rows)
        inputs = (size.logits(rows), slots, size.full(rows, 0.7), slots.long(), slots.long(), False)
        work = f"gumbel_sample, {rows} rows, {how}"
        return Contest("launch_grid", work, release, lambda: sample(*inputs))

    yield contest(size.requests, "one launch")
    yield contest(8 * size.requests, "split")


def noise(size: Size) -> Iterator[Contest]:
    release = Release("0.23.0", size)
    probs = size.full(size.requests * size.vocab, 1).view(size.requests, -1)
    sample = release.function(f"{V1_SAMPLER}:random_sample")
    work = f"random_sample, {size.requests} rows"
    yield Contest(
        "v1_noise_stream", work, release, lambda: sample(probs, {}), lambda: probs.fill_(1)
    )
    on_host = release.function("vllm_ascend._310p.sample.sampler:_random_sample_310p")
    seeded = size.generators(min(4, size.requests))
    work = f"the 310P's sampler, {len(seeded)} seeded rows"
    yield Contest("v1_seeded_310p", work, release, lambda: on_host(probs[: len(seeded)], seeded))


def filters(size: Size) -> Iterator[Contest]:
    fresh = size.logits(size.requests)
    logits = fresh.clone()
    k, p = size.full(size.requests, 20, torch.int32), size.full(size.requests, 0.9)
    # vLLM imports it under a condition, which `Peer` does not follow.
    kernel = Release("0.26.0rc1", size).function(f"{TOP_K_TOP_P_KERNEL}:apply_top_k_top_p_triton")

    def contest(patch: str, symbol: str, original: str, *, triton: bool = False) -> Contest:
        release = Release("0.26.0rc1", size, HAS_TRITON=triton, apply_top_k_top_p_triton=kernel)
        apply = release.function(symbol)
        work = f"{size.requests} rows, beside {original}"
        step, restore = lambda: apply(logits, k, p), lambda: logits.copy_(fresh)
        return Contest(patch, work, release, step, restore, has_target=not triton)

    yield contest("v1_top_k_top_p", f"{V1_SAMPLER}:_apply_top_k_top_p_pytorch", "its torch filter")
    symbol = f"{TOP_K_TOP_P}:apply_top_k_top_p"
    yield contest("v2_top_k_top_p", symbol, "vLLM's torch filter")
    yield contest("v2_top_k_top_p", symbol, "the kernel that Ascend rejects", triton=True)


def v1_drafts(size: Size) -> Iterator[Contest]:
    release = Release("0.13.0", size)
    sample = release.function(f"{V1_REJECTION}:rejection_sample")
    probs = size.logits(size.requests * DRAFTS).softmax(dim=-1)
    metadata = SimpleNamespace(
        all_greedy=False,
        all_random=True,
        temperature=size.full(size.requests, 0.7),
        generators=size.generators(size.requests // 16 + 1),
    )
    drafts, bonus = probs.argmax(dim=-1).int(), size.ints(size.requests)[:, None]
    ends = (size.ints(size.requests + 1) * DRAFTS)[1:]  # its kernels read one entry before this
    inputs = (drafts, [DRAFTS] * size.requests, DRAFTS, ends, None, probs, bonus, metadata)
    work = f"rejection_sample, {size.requests} requests, {DRAFTS} drafts"
    for patch in ("v1_draft_acceptance", "v1_seeded_recovery"):
        yield Contest(patch, work, release, lambda: sample(*inputs))


def v2_drafts(size: Size) -> Iterator[Contest]:
    release = Release("0.26.0rc1", size)
    module = "vllm_ascend.worker.v2.spec_decode.rejection_sampler_utils"
    sample = release.function(f"{module}:rejection_sample")
    width, slots = DRAFTS + 1, size.ints(size.requests)
    logits, local = size.logits(size.requests * width), size.ints(width).repeat(size.requests)
    inputs = (
        *(logits, None, logits.argmax(dim=-1).roll(1).int(), size.ints(size.requests + 1) * width),
        *(local.long(), slots, slots.repeat_interleave(width), local),
        *(size.full(size.requests, 0.7), slots.long(), DRAFTS),
    )
    work = f"rejection_sample, {size.requests} requests, {DRAFTS} drafts"
    yield Contest("v2_draft_acceptance", work, release, lambda: sample(*inputs))


def contests(size: Size) -> Iterator[Contest]:
    torch.manual_seed(0)
    vars(torch)["npu"] = torch.get_device_module(size.device)
    torch.Tensor.npu = lambda tensor: tensor.to(size.device)  # type: ignore[attr-defined]
    tl.get_element = _get_element
    for family in (launch_grid, noise, filters, v1_drafts, v2_drafts):
        yield from family(size)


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--requests", type=int, default=256)
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    if on_gpu != torch.cuda.is_available():
        parser.error("use --device cuda where there is a CUDA GPU, and --device cpu elsewhere")
    if on_gpu:
        size = Size(torch.device("cuda", 0), args.requests, 151_936)
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. No figure is an NPU's.")
    else:
        size = Size(torch.device("cpu"), 2, 64)
        _ignore_pinning()
    runtime.configure(PROFILES["cuda"], strict_mode=True)
    print("| patch | step | original, us | patched, us | speed |\n|---|---|---|---|---|")
    missed = False
    for contest in contests(size):
        original, patched = race(contest, size.device)
        speed = original / patched
        slow = on_gpu and contest.has_target and speed < TARGET
        missed |= slow
        verdict = f"{speed:.2f}x{f', below {TARGET}x' if slow else ''}"
        cells = (contest.patch, contest.work, f"{original:,.0f}", f"{patched:,.0f}", verdict)
        print(f"| {' | '.join(cells)} |", flush=True)
    return int(missed)


def _ignore_pinning() -> None:
    tensor = torch.tensor
    vars(torch)["tensor"] = lambda *args, pin_memory=False, **kwargs: tensor(*args, **kwargs)


if __name__ == "__main__":
    sys.exit(main())
