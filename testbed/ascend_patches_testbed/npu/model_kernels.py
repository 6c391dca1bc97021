"""Torch versions of Triton kernels that take no part in sampling, and are slow to interpret.

Each takes its kernel's arguments by name.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ascend_patches_testbed.npu.layers import _npu_rotary_embedding


def _rope(
    q_ptr: Tensor, k_ptr: Tensor, cos_sin_ptr: Tensor, pos_ptr: Tensor, hd: int, **rest: Any
) -> None:
    query, key = q_ptr.view(len(q_ptr), -1), k_ptr.view(len(k_ptr), -1)
    _npu_rotary_embedding(pos_ptr, query, key, hd, cos_sin_ptr, rest["IS_NEOX_STYLE"])


IN_TORCH: dict[str, Callable[..., None]] = {"_triton_rope": _rope}
