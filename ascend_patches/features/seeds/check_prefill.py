from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from ascend_patches.harness.checks import Case, Check, assert_equal
from ascend_patches.harness.request import Request
from ascend_patches.harness.runners import bare_runner, runner_sample
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.harness.v2 import V2Driver

_VOCAB = 1000


def _tokens(discards: list[bool], draws_ahead: bool, device: torch.device) -> list[int]:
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


def _compare(discards: list[bool], device: torch.device, draws_ahead: bool = False) -> None:
    in_one_step = [False] * discards.count(False)
    assert_equal(*(_tokens(each, draws_ahead, device) for each in (discards, in_one_step)))


def _cases(device: torch.device) -> Iterator[Case]:
    from vllm_ascend.sample.sampler import AscendSampler

    yield Case("a prompt in three steps", partial(_compare, [True, True, False, False], device))
    yield Case("a preempted request", partial(_compare, [False, True, False, False], device))
    if hasattr(AscendSampler, "do_async_exponential"):
        yield Case("noise drawn ahead", partial(_compare, [True, False, False], device, True))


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


def _v2_cases(device: torch.device) -> Iterator[Case]:
    yield Case("a prompt in three steps", partial(_compare_chunks, [], device))
    yield Case("beside draft tokens", partial(_compare_chunks, [5], device))
    yield Case("a preempted request", partial(_come_back, device))


CHECKS = {"v1_seeded_prefill": Check(_cases), "v2_seeded_prefill_310p": Check(_v2_cases)}
