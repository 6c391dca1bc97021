"""A row of NaN, or of banned tokens, has no best token. Two V1 draws then give no token at all."""

from typing import Any

from torch import Tensor


def sample_recovered_tokens(original: Any, *args: Any, **kwargs: Any) -> Tensor:
    """The kernel leaves -1, or the index of a lane past the row's end."""
    tokens, target_probs = original(*args, **kwargs), args[5]
    holds_only_candidates = kwargs.get("target_indices") is not None
    return tokens.clamp_(0, None if holds_only_candidates else target_probs.shape[1] - 1)


def sample_from_cdf(original: Any, weights: Tensor, uniforms: Tensor) -> Tensor:
    """The 310P's search ends past the row. An argmax, as on the other chips, would give 0."""
    tokens = original(weights, uniforms)
    return tokens * (tokens != weights.shape[-1])
