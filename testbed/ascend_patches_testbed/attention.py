"""Paged attention in torch, in place of the compiled CPU operators that the CUDA wheel lacks.

The caches are `[blocks, kv_heads, block_size, head_size]`. vLLM fixes the parameter names.
"""

from typing import Any

import torch


def write_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    *_: Any,
    **__: Any,
) -> None:
    """Store each token's key and value at its slot. A negative slot marks padding."""
    tokens = torch.nonzero(slot_mapping[: len(key)] >= 0).flatten()
    slots, block_size = slot_mapping[tokens], key_cache.shape[2]
    blocks, offsets = slots // block_size, slots % block_size
    key_cache[blocks, :, offsets] = key[tokens]
    value_cache[blocks, :, offsets] = value[tokens]


def attend(
    *,
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    output: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    block_table: torch.Tensor,
    scale: float,
    **options: Any,
) -> None:
    """Causal attention of each request's new tokens over its cache, written to `output`."""
    _require_plain_attention(options)
    starts = query_start_loc.tolist()
    for request, length in enumerate(seq_lens.tolist()):
        start, stop = starts[request : request + 2]
        if start == stop:
            continue
        positions = torch.arange(length)
        output[start:stop] = torch.nn.functional.scaled_dot_product_attention(
            query[start:stop].transpose(0, 1),
            _read_cache(key_cache, block_table[request], positions),
            _read_cache(value_cache, block_table[request], positions),
            attn_mask=positions <= positions[start - stop :, None],
            scale=scale,
            enable_gqa=True,
        ).transpose(0, 1)


def _read_cache(cache: torch.Tensor, blocks: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """One request's entries, as `[kv_heads, positions, head_size]`."""
    block_size = cache.shape[2]
    return cache[blocks[positions // block_size], :, positions % block_size].transpose(0, 1)


def _require_plain_attention(options: dict[str, Any]) -> None:
    """Ignoring a model's attention variant would give wrong text and no error."""
    plain = (
        options["causal"]
        and options["sliding_window"] in (-1, (-1, -1))
        and not options["softcap"]
        and options["alibi_slopes"] is None
        and options["s_aux"] is None
    )
    if not plain:
        raise NotImplementedError(
            "the testbed has plain causal attention only (no sliding window, soft cap, ALiBi or "
            "sinks); use a Llama-like model"
        )
