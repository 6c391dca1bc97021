from collections.abc import Callable
from typing import Any

import torch

from ascend_patches.features.history.rows import HostRows
from ascend_patches.features.history.v1 import first_token, rows_of, strengths_of
from ascend_patches.features.penalties.reference import penalties
from ascend_patches.harness import audits
from ascend_patches.harness.request import Request
from ascend_patches.patching.audit import Comparison

Call = Callable[[], object]
_NAMES = ("repetition_penalty", "frequency_penalty", "presence_penalty")


def _v1(
    call: Call, number: int, logits: torch.Tensor, metadata: Any, rows: HostRows
) -> Comparison | None:
    if metadata.no_penalties or not len(rows):
        return None
    index = int(rows.requests[number % len(rows)])
    (own,) = (rows.requests == index).nonzero()
    its_rows, first = slice(own[0], own[0] + min(len(own), audits.ROWS)), first_token(logits)
    said = (list(rows.outputs[index]), list(rows.drafts[index] if rows.drafts else ()))
    depths = rows.depths[its_rows].tolist()
    options = (metadata.prompt_token_ids, *strengths_of(metadata))
    copies = [
        audits.download(x, logits.device) for x in (logits[its_rows], *(x[index] for x in options))
    ]
    call()

    def compare(after: Any, before: Any, prompt: Any, *strengths: Any) -> int:
        tokens = ([token - first for token in part] for part in (prompt.tolist(), *said))
        arguments: list[Any] = [*tokens, *map(float, strengths)]
        return audits.mismatches(
            before, after, penalties, [(Request(*arguments), n) for n in depths]
        )

    return audits.later(
        compare, logits.device, audits.download(logits[its_rows], logits.device), *copies
    )


def _v1_plain(
    call: Call, number: int, logits: Any, sampling_metadata: Any, output_token_ids: Any
) -> Comparison | None:
    return _v1(call, number, logits, sampling_metadata, rows_of(output_token_ids))


def _v1_drafts(
    call: Call,
    number: int,
    logits: Any,
    sampling_metadata: Any,
    metadata: Any,
    _: Any,
    output_token_ids: Any,
) -> Comparison | None:
    if not isinstance(output_token_ids, HostRows):
        return None
    rows = rows_of(output_token_ids, metadata.num_draft_tokens)
    return _v1(call, number, logits, sampling_metadata, rows)


def _v2(
    call: Call,
    number: int,
    state: Any,
    logits: Any,
    row_slots: Any,
    slots: Any,
    inputs: Any,
    *_: Any,
) -> Comparison | None:
    penalised = slots[state.use_penalty[slots]]
    if not len(penalised):
        return None
    slot = int(penalised[number % len(penalised)])
    strengths = {name: float(getattr(state, name).np[slot]) for name in _NAMES}
    step = (row_slots, inputs)
    return audits.of_v2_request(
        call, state.req_states, slot, logits, step, penalties, lambda: strengths
    )


def _v2_with_context(
    call: Call, number: int, state: Any, logits: Any, ctx: Any
) -> Comparison | None:
    return _v2(
        call, number, state, logits, ctx.expanded_idx_mapping, ctx.idx_mapping_np, ctx.input_ids
    )


AUDITORS = {
    "v1:apply_penalties": _v1_plain,
    "v1:apply_to_drafts": _v1_drafts,
    "v2:apply_penalties": _v2,
    "v2:apply": _v2_with_context,
}
