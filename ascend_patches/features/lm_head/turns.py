"""Extra calls of an LM head that replicas share. Each is a collective, with equal rows from all.

A step's own call is padded to a size that all know. After it, and before the drafter's calls, the
replicas' hosts agree on the rows of one extra call after another, until none wants any.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm_ascend.distributed.parallel_state import get_lmhead_tp_group
from vllm_ascend.utils import lmhead_tp_enable

from ascend_patches.harness.replacing import replaced

Head = Callable[[Tensor], Tensor]


def logits_for_us(head: Head, hidden_states: Tensor) -> Tensor:
    rows = len(hidden_states)
    missing = _most_rows(max(rows, 1)) - rows
    return head(pad(hidden_states, (0, 0, 0, missing)))[:rows]


def help_the_others(head: Head, hidden_states: Tensor) -> None:
    """Every replica calls this once a step. Only the form of `hidden_states` counts."""
    while rows := _most_rows(0):
        head(hidden_states.new_zeros(rows, hidden_states.shape[1]))


def _most_rows(ours: int) -> int:
    # On a 310P, vllm-ascend's all_reduce leaves an int64 tensor as it was.
    rows = torch.tensor([ours], dtype=torch.int32, device="cpu")
    group = get_lmhead_tp_group().cpu_group
    torch.distributed.all_reduce(rows, torch.distributed.ReduceOp.MAX, group)
    return int(rows)


def dummy_run(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """An idle replica's step, on either runner."""
    if not lmhead_tp_enable():
        return original(self, *args, **kwargs)
    head = self.model.compute_logits

    def then_help(hidden_states: Tensor) -> Any:
        logits = head(hidden_states)
        help_the_others(head, hidden_states)
        return logits

    with replaced(self.model, "compute_logits", then_help):
        return original(self, *args, **kwargs)
