"""Penalties in the V1 rejection sampler, which has one row a draft."""

from typing import Any

import torch

from ascend_patches.ops import host_penalties
from ascend_patches.ops.host_rows import HostRows
from ascend_patches.patches.v1_common import first_token, rows_of, strengths_of


def apply_penalties(
    original: Any,
    logits: torch.Tensor,
    sampling_metadata: Any,
    metadata: Any,
    repeat_indices: torch.Tensor,
    output_token_ids: Any,
) -> torch.Tensor:
    """Only reads `sampling_metadata`, so it may be any object with the right attributes."""
    if sampling_metadata.no_penalties:
        return logits
    prompts, strengths = sampling_metadata.prompt_token_ids, strengths_of(sampling_metadata)
    if isinstance(output_token_ids, HostRows):
        # Its rows point at their requests, so the operation expands as it reads.
        rows = rows_of(output_token_ids, metadata.num_draft_tokens)
    else:
        rows, prompts = HostRows(output_token_ids), prompts[repeat_indices]
        repetition, frequency, presence = (strength[repeat_indices] for strength in strengths)
        strengths = (repetition, frequency, presence)
    host_penalties.apply(logits, rows, prompts, strengths, first_token(logits))
    return logits
