from collections.abc import Callable
from itertools import pairwise
from typing import Any

from ascend_patches.features.bad_words.reference import bad_words
from ascend_patches.features.history.rows import HostRows
from ascend_patches.features.history.v1 import first_token, rows_of
from ascend_patches.harness import audits
from ascend_patches.harness.request import Request
from ascend_patches.patching.audit import Comparison

Call = Callable[[], object]


def _v1(
    call: Call, number: int, logits: Any, words: Any, histories: Any, draft_counts: Any = None
) -> Comparison | None:
    rows = rows_of(histories, draft_counts)
    if not words or (draft_counts and not isinstance(histories, HostRows)):
        return None
    index, first = list(words)[number % len(words)], first_token(logits)
    (own,) = (rows.requests == index).nonzero()
    if not len(own):
        return None
    its_rows = slice(own[0], own[0] + min(len(own), audits.ROWS))
    # Only a word's last token is a column.
    request = Request(
        output=list(rows.outputs[index]),
        drafts=list(rows.drafts[index] if rows.drafts else ()),
        bad_words=[[*word[:-1], word[-1] - first] for word in words[index]],
    )
    expected = [(request, depth) for depth in rows.depths[its_rows].tolist()]
    before = audits.download(logits[its_rows], logits.device)
    call()
    copies = (before, audits.download(logits[its_rows], logits.device))
    return audits.later(
        lambda old, new: audits.mismatches(old, new, bad_words, expected), logits.device, *copies
    )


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
    censored = slots[state.num_bad_words.np[slots] > 0]
    if not len(censored):
        return None
    slot = int(censored[number % len(censored)])
    ends = state.bad_word_offsets.gpu[slot, : state.num_bad_words.np[slot] + 1]

    def options(tokens: Any, ends: Any) -> dict[str, Any]:
        return {"bad_words": [tokens[start:end].tolist() for start, end in pairwise(ends.tolist())]}

    step, tables = (row_slots, inputs), (state.bad_word_token_ids.gpu[slot], ends)
    return audits.of_v2_request(
        call, state.req_states, slot, logits, step, bad_words, options, *tables
    )


def _v2_with_context(
    call: Call, number: int, state: Any, logits: Any, ctx: Any
) -> Comparison | None:
    return _v2(
        call, number, state, logits, ctx.expanded_idx_mapping, ctx.idx_mapping_np, ctx.input_ids
    )


AUDITORS = {
    "v1:apply_bad_words": _v1,
    "v1:apply_bad_words_with_drafts": _v1,
    "v2:apply_bad_words": _v2,
    "v2:apply": _v2_with_context,
}
