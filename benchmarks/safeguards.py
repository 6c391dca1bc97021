"""What the self-check adds to a start, and the audit to a step. Each start is a new process."""

import json
import os
import pickle
import random
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import cloudpickle
import torch

from ascend_patches.core import runtime
from ascend_patches.device.timing import synchronize
from ascend_patches.harness import scenarios
from ascend_patches.harness.checks import Model
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.harness.v2 import V2Driver
from ascend_patches.patching import audit, layers, process
from ascend_patches.server import rank, rounds
from benchmarks import contenders
from benchmarks.targets import Result, Target

_PATCHES = {
    "v1": "v1_step,v1_penalties,v1_rejection_penalties,v1_bad_words",
    "v2": "v2_step,v2_penalties,v2_bad_words",
}
_SHARE = 0.001
_DECODE_STEP_US = 10_000


def _start_patched(runner: str, device: torch.device) -> Any:
    """Return what makes the runner's driver."""
    contenders.start("kernels", contenders.RELEASES[runner], device.type)
    from benchmarks import gpu

    def driver(requests: list[Any], vocab: int) -> Any:
        with gpu.npu_names():
            return (V1Driver if runner == "v1" else V2Driver)(requests, vocab, device)

    return SimpleNamespace(driver=driver, building=gpu.npu_names)


def _each_us(work: Callable[[], object], times: int) -> float:
    return min(timeit.repeat(work, number=times, repeat=5)) / times * 1e6


def _hooked(hook: Callable[..., Any], result: object) -> Callable[..., Any]:
    """The hook as the patch layer stacks it, over a method that does nothing."""
    service = next(each for each in process.manager().services if each.id == audit.RANKS)
    target = next(each for each in service.targets if each.code.path == hook.__name__)
    call = layers.stacked([layers.Layer(service.id, target, hook, 0)], lambda self: result)
    # As the wrapper that is bound in the method's place.
    return lambda *args, **kwargs: call(*args, **kwargs)


def _audit_cost(contender: Any, vocab: int, device: torch.device) -> dict[str, float]:
    """One of two ranks, whose steps wait for the host: the worst case for the audit."""
    group = SimpleNamespace(world_size=2, first_rank=0)
    vars(sys.modules["vllm.distributed.parallel_state"])["_TP"] = group
    from ascend_patches.server import draws

    rng, count = random.Random(0), 256 if device.type == "cuda" else 2
    requests = [scenarios.penalised(rng, vocab, 1024, 256, 0) for _ in range(count)]
    requests = [replace(r, temperature=0.7, top_k=20, top_p=0.8) for r in requests]
    driver, logits = contender.driver(requests, vocab), torch.randn(count, vocab, device=device)
    tokens = SimpleNamespace(sampled_token_ids=logits.argmax(1, keepdim=True))
    before, after = _hooked(rank.before_step, None), _hooked(draws.after_v1, tokens)

    def steps_us(share: float) -> tuple[float, float]:
        """One step at this share, and plain ones that compete with its comparisons for Python.

        Return their time, and the processor time of the other threads.
        """
        taken, elsewhere = [], []
        for _ in range(count // 2):
            synchronize(device)
            began, others = time.perf_counter(), time.process_time() - time.thread_time()
            for runtime.audit_share in (share, *[0] * (count // 8)):
                driver.step(fresh.copy_(logits))
                after(None)
            synchronize(device)
            taken.append(time.perf_counter() - began)
            audit._comparisons(os.getpid()).join()
            elsewhere.append(time.process_time() - time.thread_time() - others)
        return statistics.median(taken) * 1e6, statistics.mean(elsewhere) * 1e6

    fresh = logits.clone()
    *_, plain, audited = map(steps_us, (0, 1, 0, 1))
    runtime.audit_share = 1e-9
    assert runtime.audited[audit.RANKS], "no tokens were compared"
    assert len(runtime.audited) > 1, "no patch was audited"
    assert not {**runtime.mismatched, **runtime.errors}, (runtime.mismatched, runtime.errors)

    patch = next(patch for patch in process.manager().patches if patch.id in runtime.audited)
    code = next(target.code for target in patch.targets if target.role == "step")
    wrapped = audit.audited(patch, code, lambda original: None)
    parallel = SimpleNamespace(world_size=1, distributed_executor_backend="uni")
    worker = SimpleNamespace(vllm_config=SimpleNamespace(parallel_config=parallel))
    other_us = _each_us(lambda: after(before(worker)), 10_000)
    other_us += _each_us(lambda: wrapped(None), 10_000) * (len(runtime.audited) - 1)
    draws.forget()
    return {
        "step_us": plain[0] / (1 + count // 8),
        "audit_us": audited[0] - plain[0],
        "background_us": audited[1] - plain[1],
        "other_step_us": other_us,
        "round_us": _each_us(rounds.Rounds(_CORE).run_now, 20),
    }


def _call_rank(question: Any, non_block: bool) -> Any:
    """The engine's work and a rank's, with vLLM's encoding both ways."""
    return [pickle.loads(pickle.dumps(pickle.loads(cloudpickle.dumps(question))(None)))]


_CORE = SimpleNamespace(model_executor=SimpleNamespace(collective_rpc=_call_rank))


def _one_start(runner: str) -> dict[str, Any]:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    vocab = scenarios.VOCAB if device.type == "cuda" else 600
    contender = _start_patched(runner, device)
    # A server loads vLLM's classes and Triton's compiler whether or not it checks itself.
    warm = contender.driver([scenarios.penalised(random.Random(0), vocab, 9, 9, 1)], vocab)
    warm.step(torch.randn(warm.step_rows, vocab, device=device))
    began = time.perf_counter()
    from ascend_patches.self_check import run

    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model = Model(device, vocab, dtype, 32_768, frozenset({runner, "drafts"}))
    with contender.building():
        run.at_start(process.manager(), model, lambda own: [own])
    seconds = time.perf_counter() - began
    found = {"seconds": seconds, "verdicts": dict(runtime.verdicts)}
    found["sparse_share"] = runtime.profile.tiling.sparse_share
    assert not runtime.fallbacks, runtime.verdicts
    assert set(runtime.verdicts) == set(_PATCHES[runner].split(",")), runtime.verdicts
    return found | _audit_cost(contender, vocab, device)


def _start(runner: str, cache: str) -> dict[str, Any]:
    command, env = [sys.executable, "-m", __name__, runner], {**os.environ, "XDG_CACHE_HOME": cache}
    env |= {"ASCEND_PATCHES_ONLY": _PATCHES[runner], "ASCEND_PATCHES_AUDIT": "1"}
    return json.loads(subprocess.check_output(command, env=env).splitlines()[-1])


def _starts(runner: str) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as cold, tempfile.TemporaryDirectory() as warm:
        # The first start fills Triton's cache, so that the second one is timed without compiling.
        compiling, first, later = (_start(runner, cache) for cache in (cold, warm, warm))
    rounds_per_step = _DECODE_STEP_US / 1e6 / rounds._PERIOD_SECONDS
    per_step_us = (
        _SHARE * later["audit_us"] + later["other_step_us"] + rounds_per_step * later["round_us"]
    )
    result = {
        "benchmark": "safeguards",
        "runner": runner,
        "compiling_s": round(compiling["seconds"], 2),
        "first_s": round(first["seconds"], 2),
        "later_s": round(later["seconds"], 3),
        "audit_share_of_step": per_step_us / _DECODE_STEP_US,
        **{key: value for key, value in later.items() if key != "seconds"},
    }
    print(result, flush=True)
    yield result


SUITES = {"v1": lambda device: _starts("v1"), "v2": lambda device: _starts("v2")}
TARGETS = [
    Target(f"{limit} over {key}", 1, lambda rows, k=key, most=limit: [most / r[k] for r in rows])
    for key, limit in (("first_s", 5), ("later_s", 0.5), ("audit_share_of_step", 0.001))
]

if __name__ == "__main__":
    print(json.dumps(_one_start(sys.argv[1])))
