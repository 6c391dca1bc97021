"""Measures top-p on the tokens that top-k kept, as vLLM does."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm_ascend.ascend_config import get_ascend_config

from ascend_patches.features.filters.ops import keep_top


def apply_top_k_top_p(
    original: Callable[..., Any],
    logits: Tensor,
    k: Tensor | None,
    p: Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not getattr(get_ascend_config(), "enable_reduce_sample", False):
        return keep_top(logits, k, p)
    if k is None or p is None:
        return original(logits, k, p, *args, **kwargs)
    # Here the original first gathers each rank's best tokens.
    candidates, token_ids = original(logits, k, None, *args, **kwargs)
    return keep_top(candidates, None, p), token_ids
