"""The model would always say token 0. Token 1 opens a thought, and token 2 closes it."""

from collections.abc import Iterator
from functools import partial

import torch

from ascend_patches.features.thinking.ops import Markers
from ascend_patches.harness.checks import Case, Check, assert_equal
from ascend_patches.harness.request import Request
from ascend_patches.harness.v2 import v2_driver
from ascend_patches.patching import kept


def _compare(request: Request, expected: list[int], device: torch.device) -> None:
    """A request with no options comes first, and must be left alone."""
    driver = v2_driver([Request(), Request(drafts=request.drafts)], 4, device)
    kept.put(driver.sampler, Markers([1], [2]))
    driver.replace(1, request)
    logits = torch.tensor([[9.0, 0.0, 0.0, 0.0]] * driver.step_rows, device=device)
    assert_equal(driver.sample(logits), [[0], expected])


def _cases(device: torch.device) -> Iterator[Case]:
    thinking = partial(Request, output=[0], thinking_token_budget=2)
    traced = partial(Request, output=[0], options={"trace_decode_token_ids": [0, 3, 1, 2]})
    table = [
        ("a budget that is not spent", thinking(), [0]),
        ("a spent budget", thinking(output=[0, 0]), [2]),
        ("a budget that a draft token spends", thinking(drafts=[0, 0]), [0, 2]),
        ("a thought that a draft token ends", thinking(output=[0, 0], drafts=[2]), [2, 0]),
        ("a trace", traced(), [3]),
        ("a trace with draft tokens", traced(drafts=[3, 0]), [3, 1]),
    ]
    for name, request, expected in table:
        yield Case(name, partial(_compare, request, expected, device))


CHECKS = {"v2_forced_tokens_310p": Check(_cases)}
