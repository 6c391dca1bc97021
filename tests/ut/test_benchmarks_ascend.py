"""The benchmarks still run, at a toy size."""

import pkgutil
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch

from tests.support.patched_host import on_patched_host


def _submit_here(_, function, *arguments):
    future = Future()
    future.set_result(function(*arguments))
    return future


def _first_results():
    """One patched process plays our side and a peer's, since each new one imports all of vLLM."""
    import benchmarks
    from benchmarks import contenders, race

    contenders.Contender.submit = _submit_here
    race.mebibytes_on_device = lambda: 0  # its collection takes seconds
    race._STEPS_A_TURN, race._TOY["vocab"] = 1, 512
    for module in pkgutil.iter_modules(benchmarks.__path__, "benchmarks."):
        if module.name not in ("benchmarks.prepare", "benchmarks.plot"):  # other dependencies
            pkgutil.resolve_name(module.name)
    suites = ("grammar_mask:headline", "penalties:v1_sweep", "mrope:headline")
    cpu = torch.device("cpu")
    return [next(pkgutil.resolve_name(f"benchmarks.{suite}")(cpu)) for suite in suites]


@pytest.mark.vllm("==0.26.*")
def test_each_kind_of_work_reaches_its_patch_and_is_timed():
    results = on_patched_host("910b", _first_results)
    names = [result["benchmark"] for result in results]
    assert names == ["v1_grammar_mask", "v1_penalties", "mrope"]
    assert all(result["kernels"]["host"] > 0 for result in results)


def _step_results(runner):
    from benchmarks import contenders, step

    contenders.Contender.ask = lambda _, function, *arguments: function(*arguments)
    ThreadPoolExecutor.submit = _submit_here  # the mocked chip is this thread's
    step.CHOICES.update(runners=[runner], contenders=["kernels"], sizes=["16"], mixes=["reasoning"])
    step.MODELS, step._CLIENTS_OF = ["Qwen3-8B"], {"reasoning": ["min_tokens"]}
    cpu = torch.device("cpu")
    results = [result for name in ("clients", "tokens") for result in step.SUITES[name](cpu)]
    # The first has no such kind of traffic, and fails.
    step.CHOICES["mixes"], step.GOALS["none"] = ["none", "rollout"], step.GOALS["chat"]
    return [*results, *step.mixes(cpu), *step.sweep(cpu)]


@pytest.mark.parametrize(
    "runner",
    [
        pytest.param("v1", marks=pytest.mark.vllm("==0.26.*")),
        pytest.param("v2", marks=pytest.mark.vllm("==0.35.*")),
    ],
)
def test_each_suite_of_the_step_is_timed_and_goes_on_after_a_failure(runner):
    results = on_patched_host("910b", _step_results, runner)
    errors = [(r["mix"], r["kernels"]["error"]) for r in results if "error" in r["kernels"]]
    assert errors == [("none", "KeyError: 'none'")] * 2
    timed = [result for result in results if result["mix"] != "none"]
    assert [r["benchmark"] for r in timed] == [*["clients"] * 3, "tokens", "mixes", "sweep"]
    assert all(r["kernels"]["slowest"] > 0 and r["kernels"]["calls"] > 0 for r in timed)
