"""Keeps vLLM's top-k and top-p off a Triton kernel that Ascend cannot compile."""

from collections.abc import Callable

from torch import Tensor

from ascend_patches.features.filters.ops import keep_top


def apply_top_k_top_p(
    original: Callable[..., Tensor],
    logits: Tensor,
    k: Tensor | None,
    p: Tensor | None,
    has_topp_only_rows: bool = True,  # a hint for the kernel
) -> Tensor:
    # At every batch size, so that a request's tokens do not depend on its company.
    return keep_top(logits, k, p)
