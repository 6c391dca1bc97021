from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ascend_patches.harness import scenarios
from ascend_patches.harness.checks import Case, Check, Workload, float_dtypes
from ascend_patches.harness.runners import on_one_stage


class _Reached(BaseException):
    """Ends `sample_tokens` where the sampler would start. An Exception would be logged."""


def masked_by_the_runner(
    logits: torch.Tensor, drafts: list[int], constrained: list[int], bitmask: Any
) -> torch.Tensor:
    """Return the logits that a real runner, without a model, would sample from."""
    from vllm_ascend.worker.model_runner_v1 import ExecuteModelState, NPUModelRunner

    def sample(masked: torch.Tensor, metadata: Any) -> None:
        seen.append(masked)
        raise _Reached

    seen: list[torch.Tensor] = []
    ids = {str(index): index for index in range(len(drafts))}
    proposed = {name: [0] * count for name, count in zip(ids, drafts, strict=True) if count}
    known = {
        "logits": logits,
        "scheduler_output": SimpleNamespace(scheduled_spec_decode_tokens=proposed),
    }
    # What it is not given is None.
    runner: Any = object.__new__(type("Bare", (NPUModelRunner,), {"__getattr__": lambda *_: None}))
    runner.execute_model_state = ExecuteModelState(
        **dict.fromkeys(ExecuteModelState._fields) | known
    )
    runner.input_batch = SimpleNamespace(req_ids=list(ids), req_id_to_index=ids)
    runner.device, runner._sample = logits.device, sample
    names = list(map(str, constrained))
    with suppress(_Reached), on_one_stage():
        runner.sample_tokens(
            SimpleNamespace(structured_output_request_ids=names, grammar_bitmask=bitmask)
        )
    return seen[0]


def _bitmask(rows: int, vocab: int) -> Any:
    return np.random.default_rng(0).integers(-(2**31), 2**31, (rows, -(-vocab // 32)), np.int32)


def compare(vocab: int, dtype: torch.dtype, device: torch.device, repeats: int = 1) -> None:
    """The masks come in the scheduler's order, and one is for a request that is not here."""
    logits, bitmask = torch.randn(8, vocab).to(dtype), _bitmask(6, vocab)
    before = logits.to(device, copy=True)
    allowed = np.unpackbits(bitmask.view(np.uint8), 1, vocab, "little")
    for row, mask in ((6, 0), (7, 1), (1, 3), (2, 4), (3, 5)):
        logits[row, torch.from_numpy(allowed[mask] == 0)] = -torch.inf
    for _ in range(repeats):
        actual = masked_by_the_runner(before.clone(), [0, 2, 1, 1], [3, 9, 1], bitmask)
        # A mask computes nothing, so no rounding is allowed for.
        if wrong := int((actual.cpu() != logits).sum()):
            raise AssertionError(f"{wrong} logits are not as the masks have them")


def _cases(device: torch.device) -> Iterator[Case]:
    for dtype in float_dtypes():
        yield Case(f"odd vocabulary, {dtype}", partial(compare, 1001, dtype, device))
    yield Case(f"{scenarios.VOCAB:,} ids", partial(compare, scenarios.VOCAB, dtype, device))


def _workload(device: torch.device) -> Workload:
    logits = torch.zeros(16, scenarios.VOCAB, dtype=float_dtypes()[-1], device=device)
    step = (logits, [0] * 16, list(range(16)), _bitmask(16, scenarios.VOCAB))
    return Workload("16 requests", partial(masked_by_the_runner, *step))


CHECKS = {"v1_grammar_mask": Check(_cases, _workload)}
