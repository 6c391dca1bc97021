from functools import partial

import torch

from ascend_patches.features.nan_count.check import count
from ascend_patches.harness import trials
from ascend_patches.harness.checks import Workload
from ascend_patches.harness.probe import Model, Probe


def _compare(model: Model) -> None:
    for dtype in {torch.float32, model.dtype}:
        logits = torch.zeros(6, model.vocab, dtype=dtype)
        # The first row and the last are guards, which must not be counted.
        logits[0] = logits[-1] = logits[1, 0] = logits[1, -1] = logits[2] = torch.nan
        logits[3, 0] = torch.inf
        run = partial(lambda rows: [count(rows)], logits.to(model.device)[1:-1])
        trials.assert_repeats(run, [logits[1:-1].isnan().sum(1)], model.device)


def _workload(model: Model) -> Workload:
    return Workload("32 rows", partial(count, torch.zeros(32, model.vocab, device=model.device)))


PROBES = {"v2_libdevice": Probe({"v2", "nans"}, _compare, _workload)}
