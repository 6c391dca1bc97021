"""Penalties in both V1 samplers."""

from typing import Any

import torch

from ascend_patches.features.history.rows import HostRows
from ascend_patches.features.history.v1 import first_token, owner_of, rows_of, strengths_of
from ascend_patches.features.penalties import v1_ops


def sampler_init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    from vllm.platforms import current_platform

    original(self, *args, **kwargs)
    v1_ops.warm(torch.device(current_platform.device_type or "cpu"))


def apply_penalties(
    original: Any, logits: torch.Tensor, sampling_metadata: Any, output_token_ids: Any
) -> torch.Tensor:
    if not sampling_metadata.no_penalties:
        v1_ops.apply(
            logits,
            rows_of(output_token_ids),
            sampling_metadata.prompt_token_ids,
            strengths_of(sampling_metadata),
            first_token(logits),
            owner_of(sampling_metadata),
        )
    return logits


def apply_to_drafts(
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
    v1_ops.apply(logits, rows, prompts, strengths, first_token(logits), owner_of(sampling_metadata))
    return logits
