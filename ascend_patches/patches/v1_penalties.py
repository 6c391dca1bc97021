"""Penalties in the V1 sampler."""

from typing import Any

import torch

from ascend_patches.ops import host_penalties
from ascend_patches.patches.v1_common import first_token, rows_of, strengths_of


def sampler_init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    from vllm.platforms import current_platform

    original(self, *args, **kwargs)
    host_penalties.warm(torch.device(current_platform.device_type or "cpu"))


def apply_penalties(
    original: Any, logits: torch.Tensor, sampling_metadata: Any, output_token_ids: Any
) -> torch.Tensor:
    if not sampling_metadata.no_penalties:
        host_penalties.apply(
            logits,
            rows_of(output_token_ids),
            sampling_metadata.prompt_token_ids,
            strengths_of(sampling_metadata),
            first_token(logits),
        )
    return logits
