"""Thinking starts with 5 and ends with 6, and the model would say 0 for ever."""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import torch

from ascend_patches.harness.checks import Case, Check, assert_equal
from ascend_patches.harness.replacing import replaced
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1Driver


def _driver(request: Request, device: torch.device) -> V1Driver:
    """A request with no budget comes second, and must be left alone."""
    from vllm_ascend.ascend_config import get_ascend_config

    markers = SimpleNamespace(reasoning_start_token_ids=[5], reasoning_end_token_ids=[6])
    config = SimpleNamespace(reasoning_config=markers)
    with replaced(get_ascend_config(), "vllm_config", config):
        return V1Driver([request, Request([5], [0, 0, 0])], 8, device)


def _sample(driver: V1Driver) -> list[list[int]]:
    return driver.sample(-torch.arange(8.0, device=driver.device).repeat(driver.step_rows, 1))


def _compare(
    output: list[int], drafts: list[int], expected: list[int], device: torch.device
) -> None:
    driver = _driver(Request([5], output, drafts, thinking_token_budget=2), device)
    assert_equal(_sample(driver), [expected, [0]])


def _swap(device: torch.device) -> None:
    driver = _driver(Request([5], [0, 0], thinking_token_budget=2), device)
    driver.swap(0, 1)
    assert_equal(_sample(driver), [[0], [6]])


def _cases(device: torch.device) -> Iterator[Case]:
    table: dict[str, tuple[list[int], list[int], list[int]]] = {
        "within the budget": ([0], [], [0]),
        "the budget is spent": ([0, 0], [], [6]),
        "thinking has ended": ([0, 6, 0, 0], [], [0]),
        "a second thought": ([0, 6, 5, 0, 0], [], [6]),
        "draft tokens spend the budget": ([0], [0, 0], [0, 6]),
        "the last draft token spends it": ([0], [0], [0, 6]),
        "a draft token ends the thought": ([0, 0], [6], [6, 0]),
    }
    for name, (output, drafts, expected) in table.items():
        yield Case(name, partial(_compare, output, drafts, expected, device))
    yield Case("two requests swap rows", partial(_swap, device))


CHECKS = {"v1_thinking_budget": Check(_cases)}
