"""The API server asks the reasoning parser what ends a thought, and a worker keeps the budget."""

import pytest
from ascend_patches_testbed import tiny_model
from ascend_patches_testbed.tiny_model import END_THINK, THINK, text
from tokenizers import Tokenizer

from tests.e2e.operating.conftest import Server

pytestmark = pytest.mark.matrix
TOOL_CALL, RING = 10, [9, 10, 11, 8]


def write_model_that_calls_a_tool(folder):
    tiny_model.write_model(folder)
    path = folder / "tokenizer.json"
    tokenizer = Tokenizer.from_str(path.read_text().replace(text(TOOL_CALL), "<tool_call>"))
    tokenizer.add_tokens(["<tool_call>"])
    tokenizer.save(str(path))


@pytest.mark.parametrize(
    "chip",
    [
        pytest.param("310p", marks=pytest.mark.vllm(">=0.23")),
        pytest.param("910b", marks=pytest.mark.vllm(">=0.35")),
    ],
)
@pytest.mark.parametrize("asks_the_parser", [True, False])
def test_a_budget_leaves_a_tool_call_alone(tmp_path, chip, asks_the_parser):
    write_model_that_calls_a_tool(tmp_path / "tiny")
    settings = {"ASCEND_PATCH_THOUGHT_ENDS": str(int(asks_the_parser))}
    server = Server(tmp_path, chip, ranks=1, ASCEND_PATCH_SELF_CHECK="0", **settings)
    server.arguments.append("--reasoning-parser=qwen3")

    def answer(first):
        request = {"model": "tiny", "messages": [{"role": "user", "content": text(THINK, first)}]}
        request |= {"temperature": 0, "max_tokens": 5, "thinking_token_budget": 5}
        reply = server.http.post("/v1/chat/completions", json=request | {"return_token_ids": True})
        return reply.raise_for_status().json()["choices"][0]["token_ids"]

    with server.running():
        assert answer(8) == [*RING, 9 if asks_the_parser else END_THINK]
        assert answer(24) == [25, 26, 27, 24, END_THINK]  # no tool call on that ring
