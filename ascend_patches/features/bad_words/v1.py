"""Bad words in both V1 samplers."""

from typing import Any

import torch

from ascend_patches.features.bad_words import v1_ops
from ascend_patches.features.history.rows import HostRows
from ascend_patches.features.history.v1 import first_token, rows_of


def apply_bad_words(
    original: Any, logits: torch.Tensor, bad_words_token_ids: Any, past_tokens_ids: Any
) -> None:
    v1_ops.apply(logits, bad_words_token_ids, rows_of(past_tokens_ids), first_token(logits))


def apply_bad_words_with_drafts(
    original: Any,
    logits: torch.Tensor,
    bad_words_token_ids: Any,
    past_tokens_ids: Any,
    num_draft_tokens: list[int],
) -> None:
    words, rows = bad_words_token_ids, rows_of(past_tokens_ids, num_draft_tokens)
    if not isinstance(past_tokens_ids, HostRows):
        # The histories are already one a row, so the words must be too.
        requests = HostRows([], None, num_draft_tokens).requests.tolist()
        words = {row: words[request] for row, request in enumerate(requests) if request in words}
    v1_ops.apply(logits, words, rows, first_token(logits))
