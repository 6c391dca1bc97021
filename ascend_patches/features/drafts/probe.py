import math
from collections.abc import Callable

import torch

from ascend_patches.core import runtime
from ascend_patches.features.drafts import reference
from ascend_patches.features.drafts.ops import Drafts, Scores, Verdict, accept
from ascend_patches.harness import trials
from ascend_patches.harness.checks import Workload
from ascend_patches.harness.probe import Model, Probe

_STEPS, _BLOCK, _CHANCE = 3, 8192, 0.75


def _step(model: Model, requests: int) -> Callable[[], list[torch.Tensor]]:
    """Token 0 is always drafted, and token 1 has the rest of the probability."""
    rows, blocks = requests * (_STEPS + 1), -(-model.vocab // _BLOCK)

    def full(value: float, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.full(shape, value, dtype=dtype, device=model.device)

    logits, maxima = (
        full(-torch.inf, torch.float32, rows, model.vocab),
        full(-torch.inf, torch.float32, rows, blocks),
    )
    logits[:, 0], logits[:, 1], maxima[:, 0] = math.log(_CHANCE), math.log(1 - _CHANCE), 0
    target = Scores(logits, maxima, maxima.exp(), full(0, torch.int64, rows, blocks))
    slots = torch.arange(requests + 1, dtype=torch.int32, device=model.device)
    drafts = Drafts(
        full(0, torch.int32, rows),
        torch.arange(rows, device=model.device),
        slots * (_STEPS + 1),
        slots[:-1],
        (slots > 0).float(),  # the first request is greedy
        slots.long(),
    )

    def run() -> list[torch.Tensor]:
        # The last entry is a guard.
        accepted, lse = full(-1, torch.int32, requests + 1), full(0, torch.float32, requests)
        runtime.count_call("v2_draft_acceptance")
        accept(
            drafts,
            target,
            None,
            Verdict(full(0, torch.int64, requests, _STEPS + 1), accepted[:-1], lse, lse.clone()),
        )
        return [accepted]

    return run


def _compare(model: Model) -> None:
    requests = 4 if model.device.type == "cpu" else 48
    at_random = (
        reference.accepted([_CHANCE] * _STEPS, n, n * (_STEPS + 1)) for n in range(1, requests)
    )
    trials.assert_repeats(
        _step(model, requests), [torch.tensor([_STEPS, *at_random, -1])], model.device
    )


def _workload(model: Model) -> Workload:
    return Workload("32 requests", _step(model, 32))


PROBES = {"v2_draft_acceptance": Probe({"v2", "drafts"}, _compare, _workload)}
