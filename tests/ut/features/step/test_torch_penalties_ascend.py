"""V2's penalties in torch trust the step's bounds, and must miss no token."""

import pytest
import torch

from ascend_patches.core import runtime
from ascend_patches.harness.request import Request
from tests.support.patched_host import on_patched_host
from tests.ut.features.step.test_samplers_ascend import VOCAB, step


def greedy_tokens(drafts):
    """Each row favours small ids, and a penalty rules out those that were seen."""
    runtime.pass_over(["step", "v2_penalties"])
    options = [{"presence_penalty": 2.0}, {"repetition_penalty": 9.0}]
    requests = [Request([1], [0], list(drafts), temperature=1, top_k=1, **own) for own in options]
    logits = torch.linspace(2, 1, VOCAB).repeat(2 + 2 * len(drafts), 1)
    return step("v2", requests, logits, steps=1 if drafts else 2)[1:]


@pytest.mark.vllm_ascend(">=0.25")
def test_the_last_token_and_the_draft_tokens_are_penalised():
    assert on_patched_host("910b", greedy_tokens, []) == ([[[1], [2]], [[2], [3]]], True)
    assert on_patched_host("910b", greedy_tokens, [1, 2]) == ([[[1, 2, 3], [2]]], True)
