from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from ascend_patches.features.bad_words.reference import bad_words
from ascend_patches.features.history.audits import of_v1_request, of_v2_request
from ascend_patches.features.history.rows import HostRows
from ascend_patches.features.history.v1 import rows_of
from ascend_patches.harness import edits, front_end, scenarios
from ascend_patches.harness.audits import Call, Comparison
from ascend_patches.harness.checks import Case, Check, assert_equal, listed
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1DraftDriver, V1Driver
from ascend_patches.harness.v2 import V2Driver


class V2BadWordsDriver(V2Driver):
    state_class = "vllm.v1.worker.gpu.sample.bad_words:BadWordsState"


class Driver310(V2Driver):
    def process(self, logits: torch.Tensor) -> torch.Tensor:
        batch = self.input_batch
        rows = (batch.expanded_idx_mapping, batch.idx_mapping_np)
        self.sampler._apply_bad_words(logits, *rows, batch.input_ids, batch.expanded_local_pos)
        return logits


def _310p_cases(device: torch.device) -> Iterator[Case]:
    def prompt_does_not_count() -> None:
        request = Request([5], [10, 11], [12], bad_words=[[5, 10, 11, 70], [10, 11, 12, 60]])
        scenarios.compare(Driver310([request], 128, device), bad_words, torch.float32)

    yield Case("a word that starts in the prompt", prompt_does_not_count)
    yield from _ON_310P.cases(device)


def _both_spellings(device: torch.device) -> None:
    banned = front_end.banned_sequences(front_end.small_tokenizer(), ["cat"])
    assert_equal(banned, [front_end.ids_of("▁cat"), front_end.ids_of("cat")])


def _audit_v1(
    call: Call, number: int, logits: Any, words: Any, histories: Any, draft_counts: Any = None
) -> Comparison | None:
    if not words or (draft_counts and not isinstance(histories, HostRows)):
        return None
    index, rows = list(words)[number % len(words)], rows_of(histories, draft_counts)
    return of_v1_request(call, logits, rows, index, bad_words, bad_words=words[index])


def _audit_v2(call: Call, number: int, state: Any, *arguments: Any) -> Comparison | None:
    counts = state.num_bad_words.np

    def tables(slot: int) -> dict[str, Any]:
        ends = state.bad_word_offsets.gpu[slot, : counts[slot] + 1]
        return {"tokens": state.bad_word_token_ids.gpu[slot], "ends": ends}

    def make(*history: Any, tokens: list[int], ends: list[int]) -> Request:
        return replace(Request(*history), bad_words=[tokens[a:b] for a, b in pairwise(ends)])

    return of_v2_request(call, number, state.req_states, arguments, counts, bad_words, tables, make)


# Only vLLM's V2 code may serve: the rest has faults that a trial would not show.
_check = partial(edits.check, scenarios.censored, bad_words)
_ON_310P = _check({"": Driver310}, when={"v2"})
CHECKS = {
    "v1_bad_words": _check(
        {"sampler: ": V1Driver, "rejection: ": V1DraftDriver},
        when={"v1"},
        auditors={"v1:apply_bad_words": _audit_v1, "v1:apply_bad_words_with_drafts": _audit_v1},
    ),
    "v2_bad_words": _check(
        {"": V2BadWordsDriver},
        when={"v2"},
        release_may_serve=True,
        auditors={"v2:apply_bad_words": _audit_v2, "v2:apply": _audit_v2},
    ),
    "v2_bad_words_310p": replace(_ON_310P, cases=_310p_cases),
    "bad_word_spelling": Check(listed({"with a space and without": _both_spellings})),
}
