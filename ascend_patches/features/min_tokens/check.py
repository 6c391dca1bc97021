"""Token 2 is the stop token and the best one, and token 0 is the next best."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ascend_patches.harness.checks import Case, Check, assert_equal
from ascend_patches.harness.driver import call_with
from ascend_patches.harness.request import Request
from ascend_patches.harness.runners import Make, drivers_in_use

_FREE, _FINISHED = [1.0, 0.0, 5.0], [-torch.inf, -torch.inf, 5.0]


def _compare(
    make: Make, device: torch.device, row: list[float], expected: list[int], options: dict[str, Any]
) -> None:
    """A request with no options comes second, and must be left alone."""
    request = replace(Request(output=[0], stop_token_ids=[2]), **options)
    driver = make([request, Request()], 3, device)
    logits = torch.tensor([*[row] * request.rows, [5.0, 1.0, 0.0]], device=device)
    assert_equal(driver.sample(logits), [expected, [0]])


def _end_early(last_token: int, max_model_len: int) -> None:
    from vllm import SamplingParams
    from vllm.v1.core.sched.utils import check_stop
    from vllm.v1.request import Request as Scheduled

    request = call_with(
        Scheduled,
        request_id="0",
        prompt_token_ids=[1, 1],
        sampling_params=SamplingParams(min_tokens=5, stop_token_ids=[2]),
        pooling_params=None,
        eos_token_id=None,
    )
    verdicts = []
    for token in (0, last_token):
        request.append_output_token_ids(token)
        verdicts.append(check_stop(request, max_model_len))
    assert_equal(verdicts, [False, True])


def _cases(device: torch.device) -> Iterator[Case]:
    from vllm.sampling_params import StructuredOutputsParams

    grammar = {"min_tokens": 5, "structured_outputs": StructuredOutputsParams(choice=["a"])}
    table: list[tuple[str, list[float], list[int], dict[str, Any]]] = [
        ("too short to stop", _FREE, [0], {"min_tokens": 2}),
        ("just long enough", _FREE, [2], {"min_tokens": 1}),
        ("too short after a draft token", _FREE, [0, 0], {"min_tokens": 3, "drafts": [0]}),
        ("long enough after a draft token", _FREE, [0, 2], {"min_tokens": 2, "drafts": [0]}),
        ("a grammar that can go on", _FREE, [0], grammar),
        ("a finished grammar", _FINISHED, [2], grammar),
        ("a finished grammar, with a draft token", _FINISHED, [2], grammar | {"drafts": [1]}),
        (
            "a stop id outside the vocabulary",
            _FREE,
            [0],
            {"min_tokens": 2, "stop_token_ids": [2, 3]},
        ),
    ]
    for runner, make in drivers_in_use(v2_when="v2_has_min_tokens").items():
        for name, row, expected, options in table:
            yield Case(f"{runner}: {name}", partial(_compare, make, device, row, expected, options))
    yield Case("a finished grammar ends the request", partial(_end_early, 2, 64))
    yield Case("so does the model's length", partial(_end_early, 0, 4))


CHECKS = {"min_tokens": Check(_cases)}
