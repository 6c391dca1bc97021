"""Keeps a V1 step with drafts off Triton."""

from typing import Any

import torch

from ascend_patches.features.drafts import no_triton_ops as ops


def no_triton(original: bool) -> bool:
    """Both packages have torch paths behind this flag, which says only that Triton imports."""
    return False


def unchanged(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Here for the call count."""
    return original(*args, **kwargs)


def expand_batch_to_tokens(
    original: Any,
    x: torch.Tensor,
    cu_num_tokens: torch.Tensor,
    num_tokens: int,
    replace_from: int = 0,
    replace_to: int = 0,
) -> torch.Tensor:
    return ops.expand(x.masked_fill(x == replace_from, replace_to), cu_num_tokens, num_tokens)


def rejection_sample_of_logits(original: Any, *args: Any, **options: Any) -> torch.Tensor:
    if options.get("synthetic_mode") or options.get("fly_window_size"):
        return original(*args, **options)  # other rules of acceptance
    *drafts, logits, bonus_token_ids, metadata = args[:8]
    probs = logits if metadata.all_greedy else logits.softmax(-1, dtype=torch.float32)
    arguments: list[Any] = [*drafts, probs, bonus_token_ids, metadata]
    return rejection_sample(original, *arguments)


def rejection_sample(
    original: Any,
    draft_token_ids: torch.Tensor,
    num_draft_tokens: list[int],
    max_spec_len: int,
    cu_num_draft_tokens: torch.Tensor,
    draft_probs: torch.Tensor | None,
    target_probs: torch.Tensor,
    bonus_token_ids: torch.Tensor,
    sampling_metadata: Any,
) -> torch.Tensor:
    from vllm.v1.sample.rejection_sampler import generate_uniform_probs

    drafts, generators = draft_token_ids, sampling_metadata.generators
    corrections = target_probs.argmax(1)
    accepted = corrections == drafts
    if not sampling_metadata.all_greedy:
        uniforms = generate_uniform_probs(len(drafts), num_draft_tokens, generators, drafts.device)
        noise = target_probs.new_empty(len(num_draft_tokens), target_probs.shape[1]).exponential_()
        for request, generator in generators.items():
            if num_draft_tokens[request]:
                noise[request].exponential_(generator=generator)
        greedy, noise = (
            ops.expand(values, cu_num_draft_tokens, len(drafts))
            for values in (sampling_metadata.temperature == 0, noise)
        )
        drawn = ops.verify_at_random(drafts, draft_probs, target_probs, uniforms, noise)
        accepted, corrections = (
            accepted.where(greedy, drawn[0]),
            corrections.where(greedy, drawn[1]),
        )
    return ops.emit(drafts, accepted, corrections, bonus_token_ids, num_draft_tokens, max_spec_len)
