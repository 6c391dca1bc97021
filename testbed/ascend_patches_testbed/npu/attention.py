"""The chip's attention operators, in torch: plain causal attention over a paged cache.

Only these functions read a cache, so they keep every chip's in one layout, that of `_paged`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Lengths = Tensor | Sequence[int]
_NO_MASK, _CAUSAL = 0, 3  # the operator's `sparse_mode`


def _npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
) -> None:
    """A negative slot marks padding."""
    tokens = torch.nonzero(slot_indices[: len(key)] >= 0).flatten()
    slots = slot_indices[tokens].long()
    for new, cache in ((key, key_cache), (value, value_cache)):
        blocks = _paged(cache, *new.shape[1:])
        blocks[slots // blocks.shape[1], slots % blocks.shape[1]] = new[tokens]


def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    cache_mode: str = "Norm",
) -> None:
    _npu_reshape_and_cache(key, value, key_cache, value_cache, slot_mapping)


def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    actual_seq_lengths: Lengths,
    actual_seq_lengths_kv: Lengths,
    block_table: Tensor | None,
    num_key_value_heads: int,
    scale: float,
    sparse_mode: int,
    input_layout: str,
    **_: Any,
) -> tuple[Tensor, None]:
    new = torch.as_tensor(actual_seq_lengths).diff(prepend=torch.tensor([0]))
    is_causal = sparse_mode == _CAUSAL or (sparse_mode == _NO_MASK and new.max() == 1)
    if not is_causal or input_layout != "TND":
        raise NotImplementedError("the testbed has plain causal attention only: use a Llama")
    if block_table is None:
        return _without_cache(query, key, value, new, scale), None
    paged = key, value, block_table, num_key_value_heads
    return _with_cache(query, *paged, new, actual_seq_lengths_kv, scale), None


def _npu_flash_attention(
    *, query: Tensor, key: Tensor, value: Tensor, seq_len: Tensor, scale_value: float, **named: Any
) -> None:
    named["out"].copy_(_without_cache(query, key, value, seq_len, scale_value))


def _npu_paged_attention_splitfuse(*, query: Tensor, seq_len: Lengths, **named: Any) -> None:
    paged = (named[name] for name in ("key_cache", "value_cache", "block_table", "num_kv_heads"))
    result = _with_cache(query, *paged, seq_len, named["context_lens"], named["scale_value"])
    named["out"][: len(result)] = result


def _npu_paged_attention(**named: Any) -> None:
    _npu_paged_attention_splitfuse(seq_len=[1] * len(named["context_lens"]), **named)


def _paged(cache: Tensor, heads: int, head_size: int) -> Tensor:
    """As `[blocks, block_size, heads, head_size]`."""
    return cache.view(len(cache), -1, heads, head_size)


def _without_cache(query: Tensor, key: Tensor, value: Tensor, new: Tensor, scale: float) -> Tensor:
    rows = (new.cumsum(0) - new)[:, None] + _positions(new)
    return _attend(query, key[rows], value[rows], new, new, scale)


def _with_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    kv_heads: int,
    new: Lengths,
    total: Lengths,
    scale: float,
) -> Tensor:
    keys, values = (_paged(cache, kv_heads, query.shape[-1]) for cache in (key_cache, value_cache))
    new, total = torch.as_tensor(new), torch.as_tensor(total)[: len(new)]
    positions, block_size = _positions(total), keys.shape[1]
    slots = block_table[: len(new)].gather(1, positions // block_size), positions % block_size
    return _attend(query, keys[slots], values[slots], new, total, scale)


def _positions(lengths: Tensor) -> Tensor:
    """A row `0, 1, ...` for each length, padded with zeros."""
    positions = torch.arange(int(lengths.max()))
    return positions * (positions < lengths[:, None])


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, new: Tensor, total: Tensor, scale: float
) -> Tensor:
    """Request r has `total[r]` tokens in `keys[r]`. The last `new[r]` are rows of `query`."""
    offsets, positions = torch.arange(int(new.max())), torch.arange(keys.shape[1])
    is_new = offsets < new[:, None]
    rows = ((new.cumsum(0) - new)[:, None] + offsets) * is_new
    visible = positions <= ((total - new)[:, None] + offsets)[..., None]
    padded = torch.nn.functional.scaled_dot_product_attention(
        *(heads.float().transpose(1, 2) for heads in (query[rows], keys, values)),
        attn_mask=visible[:, None],
        scale=scale,
        enable_gqa=True,
    )
    return padded.transpose(1, 2)[is_new].to(query.dtype)


OPERATORS = (
    _npu_reshape_and_cache,
    npu_scatter_pa_kv_cache,
    npu_fused_infer_attention_score,
    _npu_flash_attention,
    _npu_paged_attention_splitfuse,
    _npu_paged_attention,
)
