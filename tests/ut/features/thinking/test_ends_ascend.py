"""What vLLM's own reasoning parsers take for the end of a thought."""

from types import SimpleNamespace
from unittest import mock

import pytest

from ascend_patches.features.structured_output.grammar_cases import tokenizer
from tests.support.patched_host import on_patched_host
from tests.ut.features.test_checks_ascend import mismatches


def ends_by_parser(*parsers):
    from vllm.config import ReasoningConfig

    words = tokenizer()
    words.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    found = {}
    for parser in parsers:
        config = ReasoningConfig(
            reasoning_parser=parser, reasoning_start_str="<think>", reasoning_end_str="So</think>"
        )
        with (
            mock.patch("vllm.tokenizers.cached_tokenizer_from_config", return_value=words),
            mock.patch("vllm.config.reasoning.cached_tokenizer_from_config", return_value=words),
        ):
            config.initialize_token_ids(None)
        found[parser] = set(map(words.decode, getattr(config, "_ascend_ends", ())))
    return found


@pytest.mark.vllm(">=0.21")
def test_a_parser_names_its_tag_and_any_tool_call_that_ends_a_thought():
    assert on_patched_host("910b", ends_by_parser, "deepseek_r1", "deepseek_v3", "qwen3", "") == {
        "deepseek_r1": {"</think>"},
        "deepseek_v3": {"</think>"},
        "qwen3": {"</think>", "<tool_call>"},
        "": set(),
    }


@pytest.mark.parametrize(
    "patch",
    [
        pytest.param("v1_thinking_budget", marks=pytest.mark.vllm(">=0.21,<0.31")),
        pytest.param("v2_thinking_budget", marks=pytest.mark.vllm(">=0.28")),
    ],
)
def test_a_budget_leaves_a_tool_call_alone(patch):
    failed, calls = on_patched_host("910b", mismatches, patch)
    assert calls
    assert not failed
    assert on_patched_host("910b", mismatches, patch, without=[patch])[0]


def ends_of_the_v1_budget():
    from vllm.config import DeviceConfig, VllmConfig
    from vllm_ascend.ascend_config import init_ascend_config

    from ascend_patches.features.thinking import check, v1

    config = VllmConfig(device_config=DeviceConfig("cpu"), additional_config={"refresh": True})
    config.reasoning_config = check._REASONING
    init_ascend_config(config)
    batch = SimpleNamespace(thinking_budget_state_holder=None)  # as on the 310P
    request = SimpleNamespace(sampling_params=SimpleNamespace(thinking_token_budget=2))
    v1.add_request(lambda *_: None, batch, request)
    return sorted(ord(end) - 1 for end in batch.thinking_budget_state_holder._markers.ends)


@pytest.mark.vllm_ascend(">=0.27")
def test_the_v1_budget_finds_the_parsers_ends_where_later_releases_keep_the_configuration():
    assert on_patched_host("910b", ends_of_the_v1_budget) == [6, 7]


def the_310ps_answers():
    """The budget is spent in both. In the second, a tool call has ended the thought."""
    import torch

    from ascend_patches.features.forced_tokens.v2_310p import custom_sampler
    from ascend_patches.features.thinking.check import _REASONING
    from ascend_patches.harness.driver import CPU
    from ascend_patches.harness.request import Request
    from ascend_patches.harness.v2 import v2_driver

    driver = v2_driver([Request(), Request()], 8, CPU)
    state = SimpleNamespace(vllm_config=SimpleNamespace(reasoning_config=_REASONING))
    custom_sampler(lambda *_: [driver.sampler], state, None)
    for slot, output in enumerate([[0, 0, 0], [0, 7, 0]]):
        driver.replace(slot, Request([5], output, thinking_token_budget=2))
    return driver.sample(-torch.arange(8.0).repeat(2, 1))


@pytest.mark.vllm_ascend(">=0.35")
def test_the_310ps_budget_leaves_a_tool_call_alone():
    assert on_patched_host("310p", the_310ps_answers) == [[6], [0]]
