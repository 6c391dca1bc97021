from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from ascend_patches.harness.checks import Case, Check
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1Driver


def runner_mid_step(driver: V1Driver, last_sampled: list[list[int]]) -> Any:
    """A real runner without a model, as async scheduling leaves it just before it samples."""
    from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

    runner = object.__new__(NPUModelRunner)
    runner.input_batch, runner.use_async_scheduling = driver.batch, True
    runner.sampler, runner.rejection_sampler = driver.sampler, driver.rejection_sampler
    runner.need_accepted_tokens, runner._draft_token_req_ids = False, None
    driver.batch.prev_req_id_to_index = dict(driver.batch.req_id_to_index)
    copied = SimpleNamespace(synchronize=lambda: None)
    driver.batch.set_async_sampled_token_ids(torch.tensor(last_sampled), copied)
    for state, drafts in zip(driver.states, driver.batch.spec_token_ids, strict=False):
        state.output_token_ids.append(-1)
        drafts[:] = [-1] * len(drafts)
    return runner


def _compare(drafts: list[int], expected: list[int], device: torch.device) -> None:
    """Logits favour small ids, and a presence penalty rules out each one that was said."""
    driver = V1Driver([Request([9], [0], drafts, presence_penalty=2.0)], 16, device)
    runner = runner_mid_step(driver, [[1]])
    logits = torch.linspace(0, -1, 16, device=device).repeat(len(drafts) + 1, 1)
    with _last_pipeline_stage():
        actual = runner._sample(logits, driver.spec_metadata).sampled_token_ids.tolist()
    if actual != [expected]:
        raise AssertionError(f"sampled {actual[0]}, not {expected}")


def _last_pipeline_stage() -> Any:
    """Stand in for the process group, which only a started engine has."""
    from vllm.distributed import parallel_state

    return mock.patch.object(parallel_state, "_PP", SimpleNamespace(world_size=1))


def _cases(device: torch.device) -> Iterator[Case]:
    from vllm.v1.worker.gpu_input_batch import InputBatch

    yield Case("the last token is still a placeholder", partial(_compare, [], [2], device))
    if hasattr(InputBatch, "update_async_spec_token_ids"):  # 0.13 refuses such requests
        yield Case("so are the drafts", partial(_compare, [2, 3, 4], [2, 3, 4, 5], device))


CHECKS = {"v1_async_history": Check(_cases)}
