from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ascend_patches.device.timing import synchronize
from ascend_patches.harness import scenarios, worker
from ascend_patches.harness.checks import (
    Case,
    Check,
    Model,
    Workload,
    assert_close,
    assert_equal,
    listed,
)
from ascend_patches.harness.request import Request
from ascend_patches.harness.runners import bare_runner, runner_sample
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.harness.v2 import V2Driver

_VOCAB = 1000


def _random_sample(probs: torch.Tensor, generators: dict[int, torch.Generator]) -> Any:
    on_310p = "vllm_ascend._310p.sample.sampler:_random_sample_310p"
    draw = worker.class_in_use("vllm_ascend.sample.sampler:random_sample", None, on_310p)
    return draw(probs, generators)


def _draws(device: torch.device, *, racing: bool) -> torch.Tensor:
    """While the main stream is busy, the side stream runs ahead to the next step's noise."""
    generators = {row: torch.Generator(device).manual_seed(row) for row in range(4)}
    busywork = torch.ones(scenarios.production_requests(device), scenarios.VOCAB, device=device)
    tokens = []
    for _ in range(16):
        for _ in range(20 if racing else 0):
            busywork.sqrt_()
        tokens.append(_random_sample(torch.ones(4, 5000, device=device), generators))
        if not racing:
            synchronize(device)
    return torch.stack(tokens).cpu()


def _race(device: torch.device) -> None:
    assert_close(_draws(device, racing=True), _draws(device, racing=False))


def _tokens(rows: list[int | None], device: torch.device) -> list[int]:
    """`rows` says where the request is in each step's batch, if it is there at all."""
    generator, tokens = torch.Generator(device).manual_seed(7), []
    for row in rows:
        generators = {} if row is None else {row: generator}
        sampled = _random_sample(torch.ones(3, _VOCAB, device=device), generators)
        tokens += [] if row is None else [int(sampled[row])]
    return tokens


def _compare_rows(rows: list[int | None], device: torch.device) -> None:
    actual = _tokens(rows, device)
    expected = _tokens([0] * len(actual), device)
    if actual != expected:
        raise AssertionError(f"a seed gave {actual}, and {expected} when left in one row")


def _workload(model: Model) -> Workload:
    probs = torch.ones(model.requests, model.vocab, device=model.device)
    return Workload(f"{len(probs)} rows", lambda: _random_sample(probs.clone(), {}))


def _v1_tokens(discards: list[bool], draws_ahead: bool, device: torch.device) -> list[int]:
    """`discards` says, for each step, whether the request is still in its prompt."""
    driver = V1Driver([Request(temperature=1.0, seed=7)], _VOCAB, device)
    runner, logits = bare_runner(driver), torch.zeros(1, _VOCAB, device=device)
    runner.discard_request_indices = SimpleNamespace(np=np.zeros(1, int))
    runner._to_list = torch.Tensor.tolist
    for discard in discards:
        runner.num_discarded_requests = int(discard)
        if draws_ahead:
            driver.sampler.do_async_exponential(1, _VOCAB, driver.batch.generators)
        output = runner_sample(runner, driver, logits.clone())
        scheduled = SimpleNamespace(num_scheduled_tokens={})
        runner._bookkeeping_sync(scheduled, output, None, logits, 0, None)
    return list(driver.states[0].output_token_ids)


def _compare_steps(discards: list[bool], device: torch.device, draws_ahead: bool = False) -> None:
    in_one_step = [False] * discards.count(False)
    assert_equal(*(_v1_tokens(each, draws_ahead, device) for each in (discards, in_one_step)))


def _v1_cases(device: torch.device) -> Iterator[Case]:
    from vllm_ascend.sample.sampler import AscendSampler

    yield Case(
        "a prompt in three steps", partial(_compare_steps, [True, True, False, False], device)
    )
    yield Case("a preempted request", partial(_compare_steps, [False, True, False, False], device))
    if hasattr(AscendSampler, "do_async_exponential"):
        yield Case("noise drawn ahead", partial(_compare_steps, [True, False, False], device, True))


def _v2_tokens(
    output: list[int], chunks: int, drafts: list[int], device: torch.device
) -> list[int]:
    """Three tokens, after a prompt that takes `chunks` steps."""
    request = Request(output=output, drafts=drafts, temperature=1.0, seed=7)
    driver, tokens = V2Driver([request], _VOCAB, device), []
    for step in range(chunks + 2):
        driver.input_batch.is_prefilling_np = np.array([step < chunks])
        tokens += driver.sample(torch.zeros(request.rows, _VOCAB, device=device))[0][:1]
    return tokens[-3:]


def _compare_chunks(drafts: list[int], device: torch.device) -> None:
    assert_equal(*(_v2_tokens([], chunks, drafts, device) for chunks in (3, 1)))


def _come_back(device: torch.device) -> None:
    first, *later = _v2_tokens([], 1, [], device)
    assert_equal(_v2_tokens([first], 1, [], device)[:2], later)


def _after_drafts(
    outputs: list[list[int]], drafts: list[list[int]], device: torch.device
) -> list[list[int]]:
    """A step of requests that have the same seed, and eight equally likely tokens."""
    requests = [
        Request(output=list(output), drafts=own, temperature=1.0, seed=7)
        for output, own in zip(outputs, drafts, strict=True)
    ]
    driver = V2Driver(requests, 8, device)
    return driver.sample(torch.zeros(driver.step_rows, 8, device=device))


def _compare_with_no_drafter(device: torch.device) -> None:
    said = [token for (token,) in _after_drafts([[0], [0, 0], [0, 0, 0]], [[]] * 3, device)]
    wrong = [(token + 1) % 8 for token in said]
    drafts = [said[:2], [said[0], wrong[1]], [wrong[0], said[1]], [-1, -1], [], said[:1]]
    expected = [said[:count] for count in (3, 2, 1, 1, 1, 2)]
    assert_equal(_after_drafts([[0]] * len(drafts), drafts, device), expected)


_ROWS = {
    "a request that changes rows": partial(_compare_rows, [2, 2, 1, 0]),
    "a request that sits out a step": partial(_compare_rows, [0, 0, None, 0]),
}
_V2_PREFILL = listed(
    {
        "a prompt in three steps": partial(_compare_chunks, []),
        "beside draft tokens": partial(_compare_chunks, [5]),
        "a preempted request": _come_back,
    }
)
CHECKS = {
    "v1_noise_stream": Check(listed({"draws queued behind other work": _race}), _workload),
    "v1_seeded_310p": Check(listed(_ROWS)),
    "v1_seeded_prefill": Check(_v1_cases),
    "v2_seeded_prefill_310p": Check(_V2_PREFILL),
    "v2_seeded_drafts": Check(listed({"right, wrong and no drafts": _compare_with_no_drafter})),
}
