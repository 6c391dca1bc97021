"""Every row favours token 7, so a request says 7 unless its own list forbids that."""

from collections.abc import Iterator
from functools import partial

import torch

from ascend_patches.harness.checks import Case, Check, assert_equal
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1Driver


def _sample(driver: V1Driver) -> list[list[int]]:
    return driver.sample(torch.arange(8.0, device=driver.device).repeat(driver.step_rows, 1))


def _take_a_vacated_row(device: torch.device) -> None:
    driver = V1Driver([Request(), Request(allowed_token_ids=[3])], 8, device)
    driver.finish(0)
    driver.add(Request())
    assert_equal(_sample(driver), [[3], [7]])


def _swap(device: torch.device) -> None:
    driver = V1Driver([Request(), Request(allowed_token_ids=[3])], 8, device)
    for expected in ([[3], [7]], [[7], [3]]):
        driver.swap(0, 1)
        assert_equal(_sample(driver), expected)


def _judge_drafts(device: torch.device) -> None:
    requests = [Request(drafts=[7]), Request(drafts=[3, 7], allowed_token_ids=[3])]
    assert_equal(_sample(V1Driver(requests, 8, device)), [[7, 7], [3, 3]])


def _cases(device: torch.device) -> Iterator[Case]:
    yield Case("a free request takes a vacated row", partial(_take_a_vacated_row, device))
    yield Case("two requests swap rows", partial(_swap, device))
    yield Case("with draft tokens", partial(_judge_drafts, device))


CHECKS = {"v1_allowed_tokens": Check(_cases)}
