from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from ascend_patches.harness.checks import Case, Check, assert_equal
from ascend_patches.harness.request import Request
from ascend_patches.harness.runners import bare_runner, runner_sample
from ascend_patches.harness.v1 import V1Driver

_VOCAB = 1000


def _tokens(discards: list[bool], device: torch.device) -> list[int]:
    """`discards` says, for each step, whether the request is still in its prompt."""
    driver = V1Driver([Request(temperature=1.0, seed=7)], _VOCAB, device)
    runner, logits = bare_runner(driver), torch.zeros(1, _VOCAB, device=device)
    runner.discard_request_indices = SimpleNamespace(np=np.zeros(1, int))
    runner._to_list = torch.Tensor.tolist
    for discard in discards:
        runner.num_discarded_requests = int(discard)
        output = runner_sample(runner, driver, logits.clone())
        scheduled = SimpleNamespace(num_scheduled_tokens={})
        runner._bookkeeping_sync(scheduled, output, None, logits, 0, None)
    return list(driver.states[0].output_token_ids)


def _compare(discards: list[bool], device: torch.device) -> None:
    assert_equal(_tokens(discards, device), _tokens([False] * discards.count(False), device))


def _cases(device: torch.device) -> Iterator[Case]:
    yield Case("a prompt in three steps", partial(_compare, [True, True, False, False], device))
    yield Case("a preempted request", partial(_compare, [False, True, False, False], device))


CHECKS = {"v1_seeded_prefill": Check(_cases)}
