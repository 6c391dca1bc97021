"""In fp16, token 1 would tie with token 0 and lose."""

from collections.abc import Iterator
from functools import partial

import torch

from ascend_patches.harness.checks import Case, Check, assert_equal
from ascend_patches.harness.request import Request
from ascend_patches.harness.v2 import v2_driver


def _compare(request: Request, row: list[float], device: torch.device) -> None:
    logits = torch.tensor([row], dtype=torch.float16, device=device)
    assert_equal(v2_driver([request], len(row), device).sample(logits), [[1]])


def _cases(device: torch.device) -> Iterator[Case]:
    table = {
        "a small bias": (Request(logit_bias={1: 0.005}), [32.0, 32, 0]),
        "a small penalty": (Request([2], [0], presence_penalty=0.005), [33.0, 33, 0]),
        "a low temperature": (Request(temperature=0.01), [700.0, 800, 0]),
    }
    for name, (request, row) in table.items():
        yield Case(name, partial(_compare, request, row, device))


CHECKS = {"v2_fp32_logits": Check(_cases)}
