"""The benchmarks still run, at a toy size."""

import pkgutil
from concurrent.futures import Future

import pytest
import torch

from tests.support.patched_host import on_patched_host


def _submit_here(contender, function, *arguments):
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
    suites = ("step:table", "step:mask", "penalties:v1_sweep", "mrope:headline")
    cpu = torch.device("cpu")
    return [next(pkgutil.resolve_name(f"benchmarks.{suite}")(cpu)) for suite in suites]


@pytest.mark.vllm("==0.26.*")
def test_each_kind_of_work_reaches_its_patch_and_is_timed():
    results = on_patched_host("910b", _first_results)
    names = [result["benchmark"] for result in results]
    assert names == ["default", "v1_grammar_mask", "v1_penalties", "mrope"]
    assert all(result["kernels"]["host"] > 0 for result in results)
    assert not results[0]["kernels"]["fell_back"]
