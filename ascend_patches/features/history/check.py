from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from ascend_patches.harness.checks import Case, Check, assert_equal
from ascend_patches.harness.request import Request
from ascend_patches.harness.runners import bare_runner, runner_sample
from ascend_patches.harness.v1 import V1Driver


def runner_mid_step(driver: V1Driver, last_sampled: list[list[int]]) -> Any:
    """A real runner without a model, as async scheduling leaves it just before it samples."""
    runner = bare_runner(driver)
    runner.use_async_scheduling = True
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
    assert_equal(runner_sample(runner, driver, logits).sampled_token_ids.tolist(), [expected])


def _show_a_custom_processor(device: torch.device) -> None:
    driver, seen = V1Driver([Request()], 16, device), []
    record = {"update_state": lambda *_: None, "apply": lambda _, logits: read(logits)}

    def read(logits: torch.Tensor) -> torch.Tensor:
        seen.extend(driver.states[0].output_token_ids)
        return logits

    driver.batch.logitsprocs.non_argmax_invariant.append(type("Custom", (), record)())
    driver.replace(0, Request([9], [0]))
    runner_sample(runner_mid_step(driver, [[1]]), driver, torch.zeros(1, 16, device=device))
    assert_equal(seen, [0, 1])


def _cases(device: torch.device) -> Iterator[Case]:
    from vllm.v1.worker.gpu_input_batch import InputBatch

    yield Case("the last token is still a placeholder", partial(_compare, [], [2], device))
    yield Case("a custom logits processor sees it", partial(_show_a_custom_processor, device))
    if hasattr(InputBatch, "update_async_spec_token_ids"):  # 0.13 refuses such requests
        yield Case("so are the drafts", partial(_compare, [2, 3, 4], [2, 3, 4, 5], device))


CHECKS = {"v1_async_history": Check(_cases)}
