import math
from functools import partial
from typing import Any

from ascend_patches.features.history.audits import of_v1_request, of_v2_request
from ascend_patches.features.history.rows import HostRows
from ascend_patches.features.history.v1 import rows_of, strengths_of
from ascend_patches.features.penalties import crossover
from ascend_patches.features.penalties.reference import penalties
from ascend_patches.harness import edits, scenarios
from ascend_patches.harness.audits import Call, Comparison
from ascend_patches.harness.checks import Model
from ascend_patches.harness.v1 import V1DraftDriver, V1Driver
from ascend_patches.harness.v2 import V2Driver

_NAMES = ("repetition_penalty", "frequency_penalty", "presence_penalty")


class V2PenaltiesDriver(V2Driver):
    state_class = "vllm.v1.worker.gpu.sample.penalties:PenaltiesState"


def _tune(model: Model) -> dict[str, float]:
    measured = crossover.measure(model.device, model.vocab, requests=32, repeats=9)
    if measured is None:
        return {}
    # Each share is another binary, so noise must not choose it. Round towards the dense sweep.
    return {"sparse_share": 2.0 ** math.floor(math.log2(measured.sparse_share or 1 / 512))}


def _audit_v1(
    call: Call, number: int, logits: Any, sampling_metadata: Any, output_token_ids: Any
) -> Comparison | None:
    rows = rows_of(output_token_ids)
    if sampling_metadata.no_penalties or not len(rows):
        return None
    index = int(rows.requests[number % len(rows)])
    tables = (sampling_metadata.prompt_token_ids, *strengths_of(sampling_metadata))
    options = {name: table[index] for name, table in zip(("prompt", *_NAMES), tables, strict=True)}
    return of_v1_request(call, logits, rows, index, penalties, **options)


def _audit_v1_drafts(
    call: Call, number: int, logits: Any, sampling: Any, metadata: Any, _: Any, histories: Any
) -> Comparison | None:
    if not isinstance(histories, HostRows):
        return None
    return _audit_v1(call, number, logits, sampling, rows_of(histories, metadata.num_draft_tokens))


def _audit_v2(call: Call, number: int, state: Any, *arguments: Any) -> Comparison | None:
    def strengths(slot: int) -> dict[str, float]:
        return {name: float(getattr(state, name).np[slot]) for name in _NAMES}

    requests, is_wanted = state.req_states, state.use_penalty
    return of_v2_request(call, number, requests, arguments, is_wanted, penalties, strengths)


_check = partial(edits.check, scenarios.penalised, penalties, release_may_serve=True)
CHECKS = {
    "v1_penalties": _check({"": V1Driver}, when={"v1"}, auditors={"v1:apply_penalties": _audit_v1}),
    "v1_rejection_penalties": _check(
        {"": V1DraftDriver},
        when={"v1", "drafts"},
        auditors={"v1:apply_to_drafts": _audit_v1_drafts},
    ),
    "v2_penalties": _check(
        {"": V2PenaltiesDriver},
        when={"v2"},
        tune=_tune,
        auditors={"v2:apply_penalties": _audit_v2, "v2:apply": _audit_v2},
    ),
}
