"""vLLM's MRotaryEmbedding, and vllm-ascend's subclass. torch.compile traces all of this."""

from typing import Any

import torch
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

from ascend_patches.features.mrope import ops

# A plugin may have put a subclass under that name.
_RELEASED = next(base for base in MRotaryEmbedding.__mro__ if base.__module__.startswith("vllm."))


def forward(
    original: Any,
    self: Any,
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
) -> Any:
    if _is_ours(self, key):
        # vLLM's own kernel works in place, and some callers count on that.
        return _rotate(self, positions, query, key, in_place=True)
    return original(self, positions, query, key, offsets)


def forward_oot(original: Any, self: Any, positions: Any, query: Any, key: Any) -> Any:
    native = self.mrope_section == [16, 24, 24] and self.is_neox_style
    if _is_ours(self, key) and not (native and _suits_npu_mrope(self, positions)):
        return _rotate(self, positions, query, key, in_place=False)
    return original(self, positions, query, key)


def forward_oot_in_place(
    original: Any, self: Any, positions: Any, query: Any, key: Any = None
) -> Any:
    native = tuple(self.mrope_section or ()) in ((16, 24, 24), (8, 12, 12))
    if _is_ours(self, key) and not (native and _suits_npu_mrope(self, positions)):
        return _rotate(self, positions, query, key, in_place=True)
    return original(self, positions, query, key)


def compile_factors(original: Any) -> dict[str, object]:
    """A graph compiled with this patch must not be loaded without it, nor the other way round."""
    return {**original(), "ascend_patches.mrope": 1}


def _suits_npu_mrope(layer: Any, positions: torch.Tensor) -> bool:
    return positions.ndim == 1 or not layer.mrope_interleaved


def _is_ours(layer: Any, key: torch.Tensor | None) -> bool:
    # A subclass with a forward_native of its own, such as Ernie's, lays its sections out otherwise.
    plain = type(layer).forward_native is _RELEASED.forward_native
    three_axes = len(layer.mrope_section or ()) == 3
    return plain and three_axes and key is not None and key.ndim > 1


def _rotate(layer: Any, positions: Any, query: Any, key: Any, in_place: bool) -> Any:
    # Before 0.16 this converts the layer's cache and returns nothing.
    converted = layer._match_cos_sin_cache_dtype(query)
    cache = layer.cos_sin_cache if converted is None else converted
    style = (list(layer.mrope_section), bool(layer.mrope_interleaved), layer.is_neox_style)
    return ops.rotate(positions, query, key, cache, layer.head_size, *style, in_place)
