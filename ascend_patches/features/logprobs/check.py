"""Every row is `[2, 1, 0]`, so each mode's scores are known."""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ascend_patches.harness.checks import Case, Check, assert_close, assert_equal
from ascend_patches.harness.driver import call_with
from ascend_patches.harness.request import Request
from ascend_patches.harness.runners import Make, bare_runner, holds, runner_sample
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.harness.v2 import v2_driver
from ascend_patches.harness.worker import is_310p

_ROW = torch.tensor([2.0, 1.0, 0.0])
_MODES = ("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits")


def _scores(mode: str, temperature: float = 0) -> torch.Tensor:
    logits = _ROW / (temperature or 1) if mode.startswith("processed") else _ROW
    return logits if mode.endswith("logits") else logits.log_softmax(0)


def _logits(driver: Any) -> torch.Tensor:
    return _ROW.to(driver.device).repeat(driver.step_rows, 1)


def _compare_mode(mode: str, temperature: float, drafts: list[int], device: torch.device) -> None:
    driver = V1Driver([Request(drafts=drafts, temperature=temperature, logprobs=3)], 3, device)
    table = runner_sample(bare_runner(driver, mode), driver, _logits(driver)).logprobs_tensors
    for row in table.logprobs:
        assert_close(row[1:], _scores(mode, temperature))


def _score_a_forbidden_token(device: torch.device) -> None:
    driver = V1Driver([Request(drafts=[0], temperature=1.5, logprobs=3)], 3, device)
    logits, runner = _logits(driver), bare_runner(driver, "processed_logits")
    logits[:, 2] = -torch.inf  # as a grammar leaves it
    table = runner_sample(runner, driver, logits).logprobs_tensors
    assert_equal(table.logprobs[0, -1].item(), -torch.inf)


def _score_a_prompt(device: torch.device) -> None:
    driver = V1Driver([Request([0, 1], prompt_logprobs=1)], 3, device)
    runner = bare_runner(driver, "raw_logits")
    runner.num_prompt_logprobs, runner._sync_device = {"0": 1}, lambda: None
    runner.query_start_loc = SimpleNamespace(np=np.array([0]))
    runner.model = SimpleNamespace(compute_logits=lambda hidden: hidden)
    table = runner._get_prompt_logprobs_dict(_logits(driver).repeat(2, 1), {"0": 2})["0"]
    torch.zeros(1, device=device).item()  # the copies to the host are asynchronous
    assert_close(table.logprobs, torch.tensor([[1.0, 2.0]]))


def _hand_over_drafts(device: torch.device) -> None:
    """The scheduler slices each request's positions out of the runner's lists."""
    driver = V1Driver([Request(drafts=[n, 0], logprobs=1) for n in (1, 0)], 3, device)
    runner = bare_runner(driver)
    runner.discard_request_indices = SimpleNamespace(np=np.array([], int))
    output = runner_sample(runner, driver, _logits(driver))
    scheduled = SimpleNamespace(num_scheduled_tokens={})
    results = runner._bookkeeping_sync(scheduled, output, None, _ROW, 0, driver.spec_metadata)
    lists = next(result for result in results if hasattr(result, "slice_request"))
    assert_equal(lists.slice_request(1, 3).logprob_token_ids.tolist(), [[0, 0]] * 3)


def _compare_chosen(make: Make, drafts: list[int], device: torch.device) -> None:
    chosen = Request(drafts=drafts, logprobs=1, logprob_token_ids=[2, 1])
    driver = make([chosen, Request(drafts=drafts, logprobs=2)], 3, device)
    table = driver.step(_logits(driver)).logprobs_tensors
    ids = [[0, 2, 1]] * chosen.rows + [[0, 0, 1]] * chosen.rows
    assert_equal(table.logprob_token_ids.tolist(), ids)
    assert_close(table.logprobs, _scores("raw_logprobs")[torch.tensor(ids)])


def _compare_ranks(drafts: list[int], device: torch.device) -> None:
    driver = v2_driver([Request(drafts=drafts, logprobs=1, allowed_token_ids=[1])], 3, device)
    table = driver.step(_logits(driver)).logprobs_tensors
    assert_equal(table.selected_token_ranks.tolist(), [2] * driver.step_rows)
    assert_close(table.logprobs, _scores("raw_logprobs")[[1, 0]].repeat(driver.step_rows, 1))


def _score_a_padded_prompt(known: int, device: torch.device) -> None:
    """The step has the prompt's last token and three draft tokens, after `known` in a chunk."""
    from vllm.v1.worker.gpu.sample.prompt_logprob import PromptLogprobsWorker

    driver = v2_driver([Request([1] * (known + 1), prompt_logprobs=1)], 3, device)
    scorer = call_with(PromptLogprobsWorker, max_num_reqs=1, device=device)
    scorer.add_request("0", 0, driver.params_of(driver.requests[0]))
    tokens, length = driver.ints([1] * (known + 5))[None], np.array([known + 1])
    for done, scheduled in [(0, known), (known, 4)][not known :]:
        batch = SimpleNamespace(
            req_ids=["0"],
            idx_mapping=driver.ints([0]),
            idx_mapping_np=np.array([0]),
            num_tokens=scheduled,
            num_scheduled_tokens=np.array([scheduled]),
            num_computed_prefill_tokens_np=np.array([done]),
            prefill_len_np=length,
            query_start_loc=driver.ints([0, scheduled]),
            query_start_loc_np=np.array([0, scheduled]),
        )
        hidden = _ROW.to(device).repeat(scheduled, 1)
        tables = scorer.compute_prompt_logprobs(
            lambda rows: rows, hidden, batch, tokens, driver.ints([done]), length
        )
    assert_equal([len(table.logprobs) for table in tables.values()], [known] if known else [])


def _v1_cases(device: torch.device) -> Iterator[Case]:
    from vllm import SamplingParams

    for drafts, suffix in (([], ""), ([0], ", with a draft token")):
        for mode in _MODES:
            for temperature in (0, 0.5):
                name = f"{mode} at temperature {temperature}{suffix}"
                yield Case(name, partial(_compare_mode, mode, temperature, drafts, device))
        if hasattr(SamplingParams, "logprob_token_ids"):
            run = partial(_compare_chosen, V1Driver, drafts, device)
            yield Case(f"chosen ids beside the best tokens{suffix}", run)
    yield Case("a forbidden token, with a draft token", partial(_score_a_forbidden_token, device))
    yield Case("a prompt's logits", partial(_score_a_prompt, device))
    yield Case("draft tokens' logprobs reach the scheduler", partial(_hand_over_drafts, device))


def _rank_with_the_plugins_kernel(device: torch.device) -> None:
    from vllm_ascend.worker.v2.sample.logprob import compute_topk_logprobs

    table = compute_topk_logprobs(_ROW.to(device)[None], 1, torch.tensor([1], device=device))
    assert_equal(table.selected_token_ranks.tolist(), [2])


def _v2_cases(device: torch.device) -> Iterator[Case]:
    for drafts, suffix in (([], ""), ([1], ", with a draft token")):
        yield Case(f"ranks count from 1{suffix}", partial(_compare_ranks, drafts, device))
    if is_310p():
        return
    if holds("ascend_has_a_rank_kernel"):
        yield Case("vllm-ascend's own ranks", partial(_rank_with_the_plugins_kernel, device))
    if holds("v2_drafts_ignore_chosen_ids") or holds("v2_drafts_score_chosen_ids"):
        run = partial(_compare_chosen, v2_driver, [0], device)
        yield Case("chosen ids, with a draft token", run)
    for known, name in ((0, "a prompt of one token"), (2, "a prompt's last token")):
        if holds("v2_is_mature"):
            run = partial(_score_a_padded_prompt, known, device)
            yield Case(f"{name}, padded with draft tokens", run)


CHECKS = {"v1_logprobs": Check(_v1_cases), "v2_logprobs": Check(_v2_cases)}
