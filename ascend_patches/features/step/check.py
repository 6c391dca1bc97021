from collections.abc import Iterator
from functools import partial

import torch

from ascend_patches.features.step import batches, probe
from ascend_patches.harness import scenarios
from ascend_patches.harness.checks import Case, Check, Workload, float_dtypes
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.harness.v2 import V2Driver


def _cases(make: batches.MakeDriver, device: torch.device) -> Iterator[Case]:
    compare, dtype = partial(batches.compare, make), float_dtypes()[-1]
    for each in float_dtypes():
        yield Case(
            f"odd vocabulary, {each}",
            partial(compare, batches.NARROW, 3, 0, scenarios.SMALL_VOCAB, each, device),
        )
    yield Case(
        "3 draft tokens",
        partial(compare, batches.NARROW, 3, 3, scenarios.SMALL_VOCAB, dtype, device),
    )
    # Triton's interpreter would take minutes over a full batch.
    vocab = scenarios.SMALL_VOCAB if device.type == "cpu" else scenarios.VOCAB
    yield Case(
        f"each kind of row, {vocab:,} ids", partial(probe.compare_draws, vocab, dtype, device)
    )
    if device.type != "cpu":
        for drafts in (0, 3):
            name = f"256 mixed requests, {drafts} draft tokens, {vocab:,} ids"
            yield Case(name, partial(compare, batches.MIXED, 256, drafts, vocab, dtype, device))


def _workload(make: batches.MakeDriver, device: torch.device) -> Workload:
    count = scenarios.production_requests(device)
    return batches.workload(make, count, scenarios.VOCAB, float_dtypes()[-1], device)


CHECKS = {
    patch: Check(partial(_cases, make), partial(_workload, make))
    for patch, make in (("v1_step", V1Driver), ("v2_step", V2Driver), ("v2_step_310p", V2Driver))
}
