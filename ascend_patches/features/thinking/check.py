"""Thinking starts with 5 and ends with 6, or with a tool call's 7. The model would say only 0."""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ascend_patches.harness import host_memory
from ascend_patches.harness.checks import Case, Check, assert_equal, listed
from ascend_patches.harness.driver import call_with
from ascend_patches.harness.replacing import replaced
from ascend_patches.harness.request import Request
from ascend_patches.harness.runners import holds
from ascend_patches.harness.v1 import V1Driver

_REASONING = SimpleNamespace(
    reasoning_start_token_ids=[5],
    reasoning_end_token_ids=[6],
    natural_reasoning_end_token_ids=[6],
    _ascend_ends=[[6], [7]],
)
_V2_ARGUMENTS = (
    "expanded_idx_mapping",
    "idx_mapping",
    "idx_mapping_np",
    "input_ids",
    "expanded_local_pos",
)
_Table = dict[str, tuple[list[int], list[int], list[int]]]
# The output, the draft tokens, and the step's tokens under a budget of 2.
_TOOL_CALLS: _Table = {
    "a tool call has ended the thought": ([0, 7, 0], [], [0]),
    "a draft token starts a tool call": ([0], [7, 0], [7, 0, 0]),
    "a thought after a tool call": ([7, 0, 5, 0, 0], [], [6]),
}


def _driver(request: Request, device: torch.device) -> V1Driver:
    """A request with no budget comes second, and must be left alone."""
    from ascend_patches.features.thinking.v1 import place_of_the_config

    config = SimpleNamespace(reasoning_config=_REASONING)
    with replaced(*place_of_the_config(), config):
        return V1Driver([request, Request([5], [0, 0, 0])], 8, device)


def _logits(rows: int, drafts: list[int], device: torch.device) -> torch.Tensor:
    logits = -torch.arange(8.0).repeat(rows, 1)
    if drafts[:1] == [7]:  # the model agrees with that draft
        logits[0, 7] = 1
    return logits.to(device)


def _sample(driver: V1Driver) -> list[list[int]]:
    return driver.sample(_logits(driver.step_rows, driver.requests[0].drafts, driver.device))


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
    table: _Table = {
        "within the budget": ([0], [], [0]),
        "the budget is spent": ([0, 0], [], [6]),
        "thinking has ended": ([0, 6, 0, 0], [], [0]),
        "a second thought": ([0, 6, 5, 0, 0], [], [6]),
        "draft tokens spend the budget": ([0], [0, 0], [0, 6]),
        "the last draft token spends it": ([0], [0], [0, 6]),
        "a draft token ends the thought": ([0, 0], [6], [6, 0]),
    }
    for name, (output, drafts, expected) in (table | _TOOL_CALLS).items():
        yield Case(name, partial(_compare, output, drafts, expected, device))
    yield Case("two requests swap rows", partial(_swap, device))


def _compare_v2(device: torch.device) -> None:
    """One slot serves each request in turn."""
    from vllm.sampling_params import SamplingParams
    from vllm.v1.worker.gpu.sample.thinking_budget import ThinkingBudgetState

    def ints(values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    slots = SimpleNamespace(max_num_reqs=1, device=device)
    with host_memory.shared_with(device):
        state = ThinkingBudgetState(slots, _REASONING)
    for name, (output, drafts, expected) in _TOOL_CALLS.items():
        rows = len(expected)
        slots.all_token_ids = SimpleNamespace(gpu=ints([[5, *output]]))
        slots.total_len = SimpleNamespace(gpu=ints([len(output) + 1]))
        state.add_request(0, SamplingParams(thinking_token_budget=2))
        state.apply_staged_writes()
        given = dict[str, Any](
            expanded_idx_mapping=ints([0] * rows),
            idx_mapping=ints([0]),
            idx_mapping_np=np.array([0]),
            expanded_local_pos=ints(range(rows)),
            input_ids=ints([output[-1], *drafts]),
            pos=None,
            seq_lens_upper_bound_np=None,
        )
        if holds("v2_states_take_a_context"):
            from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext

            arguments = [call_with(LogitsContext, **given)]
        else:
            arguments = [given[name] for name in _V2_ARGUMENTS]
        state.apply(logits := _logits(rows, drafts, device), *arguments)
        assert_equal({name: logits.argmax(1).tolist()}, {name: expected})


CHECKS = {
    "v1_thinking_budget": Check(_cases),
    "v2_thinking_budget": Check(listed({"a tool call ends a thought": _compare_v2})),
}
