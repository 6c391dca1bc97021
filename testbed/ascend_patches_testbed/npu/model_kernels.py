"""Torch versions of Triton kernels that take no part in sampling, and are slow to interpret.

Each takes its kernel's arguments by name. The testbed has no context parallelism.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ascend_patches_testbed.npu.layers import _npu_rotary_embedding

_NO_SLOT = -1


def _rope(
    q_ptr: Tensor, k_ptr: Tensor, cos_sin_ptr: Tensor, pos_ptr: Tensor, hd: int, **rest: Any
) -> None:
    query, key = q_ptr.view(len(q_ptr), -1), k_ptr.view(len(k_ptr), -1)
    _npu_rotary_embedding(pos_ptr, query, key, hd, cos_sin_ptr, rest["IS_NEOX_STYLE"])


def _write_slots(
    slots: Tensor, table: Tensor, block_size: int, starts: Tensor, positions: Tensor
) -> None:
    """Where each token's key and value go. `table` has a row of blocks for each request."""
    requests = torch.repeat_interleave(starts.diff())
    positions = positions[: len(requests)]
    blocks = table[requests, (positions // block_size).clamp(max=table.shape[1] - 1)]
    slots.fill_(_NO_SLOT)[: len(requests)] = blocks * block_size + positions % block_size


def _v1_slots(grid: tuple[int, ...], **named: Any) -> None:
    starts = named["query_start_loc_ptr"][: grid[0]]
    table = named["block_table_ptr"].view(-1, named["block_table_stride"])
    slots = named["slot_mapping_ptr"]
    _write_slots(slots, table, named["block_size"], starts, named["positions_ptr"])


def _v2_slots(grid: tuple[int, ...], idx_mapping: Tensor, **named: Any) -> None:
    starts, rows = named["query_start_loc"][: grid[1]], idx_mapping[: grid[1] - 1]
    for group, slots in enumerate(named["slot_mappings_ptr"]):
        width, block_size = (
            int(named[key][group]) for key in ("block_table_strides", "block_sizes")
        )
        memory = ctypes.c_int32 * ((int(rows.max().clamp(min=0)) + 1) * width)
        table = memory.from_address(named["block_table_ptrs"][group].item())
        table = torch.frombuffer(table, dtype=torch.int32).view(-1, width)
        _write_slots(slots, table[rows], block_size, starts, named["pos"])
        is_dummy = (rows < 0).repeat_interleave(starts.diff())  # an idle replica's requests
        slots[: len(is_dummy)][is_dummy] = _NO_SLOT


IN_TORCH: dict[str, Callable[..., None]] = {
    "_triton_rope": _rope,
    "_compute_slot_mapping_kernel": _v1_slots,
    "_compute_slot_mappings_kernel": _v2_slots,
}
