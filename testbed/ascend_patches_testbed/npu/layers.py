"""The chip's native operators that a Llama's layers call, in torch."""

from typing import Any

import torch
from torch import Tensor

from ascend_patches_testbed.npu.operators import npu_mrope


def npu_rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    inverse_rms = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)
    return (x * inverse_rms * gamma).to(x.dtype), inverse_rms


def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    total = x1 + x2
    return *npu_rms_norm(total, gamma, epsilon), total


def npu_add_rms_norm_bias(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None = None, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    normed, inverse_rms, total = npu_add_rms_norm(x1, x2, gamma, epsilon)
    return normed if beta is None else normed + beta, inverse_rms, total


def npu_swiglu(x: Tensor, dim: int = -1) -> Tensor:
    gate, up = x.chunk(2, dim)
    return torch.nn.functional.silu(gate) * up


def _npu_rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, table: Tensor, is_neox: bool
) -> None:
    mode = "half" if is_neox else "interleave"
    turned = npu_mrope(positions, query, key, table, head_size, rotary_mode=mode)
    query.copy_(turned[0])
    key.copy_(turned[1])


def rotary_embedding(positions: Tensor, query: Tensor, key: Tensor, *rest: Any) -> Any:
    query, key = query.clone(), key.clone()
    _npu_rotary_embedding(positions, query.flatten(1), key.flatten(1), *rest)
    return query, key


def npu_format_cast(tensor: Tensor, acl_format: int, **_: Any) -> Tensor:
    """A format is how the chip lays a tensor out. It changes no value."""
    return tensor


def empty_with_format(size: Any, *, acl_format: int, **options: Any) -> Tensor:
    return torch.empty(size, **options)


def _npu_matmul_add_fp32(x: Tensor, weight: Tensor, total: Tensor) -> None:
    total += x.float().T @ weight.float()


OPERATORS = (
    npu_rms_norm,
    npu_add_rms_norm,
    npu_swiglu,
    _npu_rotary_embedding,
    npu_format_cast,
    empty_with_format,
    _npu_matmul_add_fp32,
)
VLLM_ASCEND_OPERATORS = (npu_add_rms_norm_bias, rotary_embedding)
