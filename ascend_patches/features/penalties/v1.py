"""Penalties in both V1 samplers."""

import operator
from typing import Any, NamedTuple

import torch

from ascend_patches.core import runtime
from ascend_patches.core.profiles import Profile
from ascend_patches.features.history.rows import HostRows
from ascend_patches.features.history.v1 import first_token, rows_of, strengths_of
from ascend_patches.features.penalties import v1_ops
from ascend_patches.patching import kept, process


class _Warmed(set[tuple[Profile, str]]):
    """With the back end. The self-check may build a sampler before either is settled."""


class _AsBuilt(NamedTuple):
    """Rides on the prompts that the batch made. A model may edit them, or bring its own."""

    edits: int
    strengths: v1_ops.Strengths


def sampler_init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    from vllm.platforms import current_platform

    original(self, *args, **kwargs)
    # Some models build a sampler at every step.
    warmed = kept.of(process.manager(), _Warmed)
    if (form := (runtime.profile, runtime.backend_of(v1_ops.OPERATION))) not in warmed:
        v1_ops.warm(torch.device(current_platform.device_type or "cpu"))
        warmed.add(form)


def make_sampling_metadata(original: Any, self: Any) -> Any:
    metadata = original(self)
    if not metadata.no_penalties:
        # A tensor made in inference mode does not count its edits. This one shares its memory.
        with torch.inference_mode(False):
            prompts: torch.Tensor = metadata.prompt_token_ids.new_empty(0)
            metadata.prompt_token_ids = prompts.set_(metadata.prompt_token_ids)
        kept.put(prompts, _AsBuilt(prompts._version, strengths_of(metadata)))
    return metadata


def apply_penalties(
    original: Any, logits: torch.Tensor, sampling_metadata: Any, output_token_ids: Any
) -> torch.Tensor:
    return _apply(logits, sampling_metadata, rows_of(output_token_ids))


def apply_to_drafts(
    original: Any,
    logits: torch.Tensor,
    sampling_metadata: Any,
    metadata: Any,
    repeat_indices: torch.Tensor,
    output_token_ids: Any,
) -> torch.Tensor:
    """Our rows point at their requests. Any others need a prompt and strengths for each row."""
    requests = None if isinstance(output_token_ids, HostRows) else repeat_indices
    rows = rows_of(output_token_ids, metadata.num_draft_tokens)
    return _apply(logits, sampling_metadata, rows, requests)


def _apply(
    logits: torch.Tensor, metadata: Any, rows: HostRows, requests: torch.Tensor | None = None
) -> torch.Tensor:
    """Only reads `metadata`, so it may be any object with the right attributes."""
    if metadata.no_penalties:
        return logits
    prompts: torch.Tensor = metadata.prompt_token_ids
    strengths, built = strengths_of(metadata), kept.find(prompts, _AsBuilt)
    edited = not (
        built
        and built.edits == prompts._version
        and all(map(operator.is_, built.strengths, strengths))
    )
    if requests is not None:
        repetition, frequency, presence = (strength[requests] for strength in strengths)
        prompts, strengths = prompts[requests], (repetition, frequency, presence)
    # The one object in a step's metadata that lasts as long as the runner's batch.
    owner = getattr(metadata, "logitsprocs", None)
    v1_ops.apply(logits, rows, prompts, strengths, first_token(logits), owner, edited)
    return logits
