"""This replica scores a prompt of four tokens. The other wants five rows, and then two."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ascend_patches.harness.checks import Check, assert_close, assert_equal, listed
from ascend_patches.harness.replacing import replaced
from ascend_patches.harness.request import Request
from ascend_patches.harness.runners import bare_runner
from ascend_patches.harness.v1 import V1Driver

_PROMPT, _VOCAB, _THEIR_ROWS = [1, 2, 3, 4], 8, [5, 2]


@contextmanager
def _shared_head() -> Iterator[Callable[[Tensor], Tensor]]:
    """It changes nothing, and must be called with the other replica's rows."""
    from vllm_ascend.ascend_config import get_ascend_config
    from vllm_ascend.distributed import parallel_state

    wanted, called = iter(_THEIR_ROWS), []

    def head(hidden_states: Tensor) -> Tensor:
        called.append(len(hidden_states))
        return hidden_states

    with (
        replaced(get_ascend_config().finegrained_tp_config, "lmhead_tensor_parallel_size", 2),
        replaced(parallel_state, "_LMTP", SimpleNamespace(cpu_group=None)),
        replaced(
            torch.distributed, "all_reduce", lambda rows, *_: rows.clamp_(min=next(wanted, 0))
        ),
    ):
        yield head
    assert_equal(called, _THEIR_ROWS)


def _logits(device: torch.device) -> Tensor:
    return torch.arange(len(_PROMPT) * _VOCAB, device=device).float().sin().view(-1, _VOCAB)


def _on_v1(device: torch.device) -> None:
    driver, logits = V1Driver([Request(prompt=_PROMPT)], _VOCAB, device), _logits(device)
    runner, name = bare_runner(driver), driver.states[0].req_id
    runner.num_prompt_logprobs, runner._sync_device = {name: 0}, torch.npu.synchronize  # type: ignore[attr-defined]
    runner.query_start_loc = SimpleNamespace(np=np.zeros(1, int))
    with _shared_head() as head:
        runner.model = SimpleNamespace(compute_logits=head)
        scores = runner._get_prompt_logprobs_dict(logits, {name: len(_PROMPT)})[name]
    right = logits.cpu().log_softmax(1)[range(len(_PROMPT) - 1), _PROMPT[1:]]
    assert_close(scores.logprobs[:, 0], right)


def _on_v2(device: torch.device) -> None:
    """The rest of the step would need a model, so it is left out."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm_ascend.worker.v2.model_runner import NPUModelRunner

    logits, bare = (
        _logits(device),
        type("Bare", (NPUModelRunner,), {"__getattr__": lambda *_: None}),
    )
    runner: Any = object.__new__(bare)
    runner._finalize_dump_data = lambda: None
    runner.prompt_logprobs_worker = SimpleNamespace(
        uses_prompt_logprobs=np.ones(1), compute_prompt_logprobs=lambda head, rows: head(rows)
    )

    def only_score(self: Any, _: None) -> Any:
        return self.prompt_logprobs_worker.compute_prompt_logprobs(head, logits)

    with _shared_head() as head, replaced(GPUModelRunner, "sample_tokens", only_score):
        assert_close(runner.sample_tokens(None), logits)


CHECKS = {
    "v1_shared_lm_head": Check(listed({"a prompt beside another replica's": _on_v1})),
    "v2_shared_lm_head": Check(listed({"a prompt beside another replica's": _on_v2})),
}
