from collections.abc import Iterator
from functools import partial
from unittest import mock

import torch

from ascend_patches.harness.checks import Case, Check, assert_equal
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1Driver

_EXPECTED = [[3, 3, 3], [3], [3]]


def _driver(device: torch.device) -> V1Driver:
    drafts: list[list[int]] = [[3, 3], [], [1]]
    return V1Driver(
        [Request(drafts=tokens, temperature=0.7, seed=0) for tokens in drafts], 4, device
    )


def _sample(driver: V1Driver) -> None:
    row = torch.tensor([-100.0, -100, -100, 0], device=driver.device)
    assert_equal(driver.sample(row.repeat(driver.step_rows, 1)), _EXPECTED)


def _draw_noise_early(device: torch.device) -> None:
    from vllm_ascend.ascend_config import get_ascend_config

    driver = _driver(device)
    driver.sampler.do_async_exponential(driver.step_rows, driver.vocab, {})
    with mock.patch.object(get_ascend_config(), "enable_async_exponential", True):
        _sample(driver)


def _cases(device: torch.device) -> Iterator[Case]:
    from vllm_ascend.sample.sampler import AscendSampler

    yield Case("requests with 2, 0 and 1 draft tokens", lambda: _sample(_driver(device)))
    if hasattr(AscendSampler, "do_async_exponential"):
        yield Case("with enable_async_exponential", partial(_draw_noise_early, device))


CHECKS = {"v1_draft_bounds": Check(_cases)}
