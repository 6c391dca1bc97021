"""Token 0 is the best by 1, and a request with no options comes first."""

from collections.abc import Iterator
from functools import partial

import torch

from ascend_patches.harness.checks import Case, Check, assert_equal
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1Driver


def _compare(request: Request, expected: list[int], device: torch.device) -> None:
    driver = V1Driver([Request(drafts=[0]), request], 3, device)
    logits = torch.tensor([[2.0, 1.0, 1.0]] * driver.step_rows, device=device)
    for _ in range(20 if request.temperature else 1):
        assert_equal(driver.sample(logits.clone()), [[0, 0], expected])


def _cases(device: torch.device) -> Iterator[Case]:
    bias = {1: 2.0}
    filtered = partial(Request, temperature=2.0, min_p=0.62)  # the others have 0.61 of the best
    table = [
        ("a bias that accepts draft tokens", Request(drafts=[1, 1], logit_bias=bias), [1, 1, 1]),
        ("a bias that rejects one", Request(drafts=[1, 0], logit_bias=bias), [1, 1]),
        (
            "a bias before the penalties",
            Request(prompt=[1], drafts=[1], logit_bias=bias, repetition_penalty=1.6),
            [0],
        ),
        ("min_p that accepts draft tokens", filtered(drafts=[0, 0]), [0, 0, 0]),
        ("min_p that rejects one", filtered(drafts=[1, 0]), [0]),
    ]
    for name, request, expected in table:
        yield Case(name, partial(_compare, request, expected, device))


CHECKS = {"draft_options": Check(_cases)}
