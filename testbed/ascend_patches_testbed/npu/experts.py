"""The chip's operators for a mixture of experts that is not quantised, in torch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_SIGMOID = 1  # the gate's `norm_type`; 0 is softmax
_RUNNING_TOTALS = 0  # how a list gives the experts' tokens; 1 is a count for each
_NOT_QUANTISED, _NOT_HERE = -1, -1


def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None,
    group_count: int,
    renorm: int,
    norm_type: int,
    routed_scaling_factor: float,
    eps: float,
    **_: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The bias takes part in the choice of experts, but not in their weights."""
    if group_count != 1:
        raise NotImplementedError("the testbed's experts are all in one group")
    scores = x.float().sigmoid() if norm_type == _SIGMOID else x.float().softmax(-1)
    chosen = (scores if bias is None else scores + bias).topk(k).indices
    weights = scores.gather(1, chosen)
    if renorm or norm_type == _SIGMOID:
        weights /= weights.sum(-1, keepdim=True) + eps
    return (weights * routed_scaling_factor).to(x.dtype), chosen.int(), scores


def moe_gating_top_k(x: Tensor, *, bias_opt: Tensor | None, **named: Any) -> Any:
    return npu_moe_gating_top_k(x, bias=bias_opt, **named)


def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    active_expert_range: Sequence[int],
    quant_mode: int,
    expert_tokens_num_type: int = _RUNNING_TOTALS,
    **_: Any,
) -> tuple[Tensor, Tensor, Tensor, None]:
    """A copy of each token for each of its experts, sorted by expert, and where each copy went."""
    if quant_mode != _NOT_QUANTISED:
        raise NotImplementedError("the testbed has no quantisation")
    first, end = active_expert_range
    experts = expert_idx.flatten()
    is_here = (first <= experts) & (experts < end)
    order = experts.where(is_here, end).argsort(stable=True)
    places = order.argsort().where(is_here, _NOT_HERE).int()
    counts = torch.bincount(experts[is_here] - first, minlength=end - first)
    counts = counts.cumsum(0) if expert_tokens_num_type == _RUNNING_TOTALS else counts
    return x[order // expert_idx.shape[1]], places, counts, None


def npu_moe_init_routing_custom(x: Tensor, expert_idx: Tensor, **named: Any) -> Any:
    return npu_moe_init_routing_v2(x, expert_idx, **named)


def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    group_list: Tensor,
    group_list_type: int,
    bias: None = None,
    **_: int,
) -> list[Tensor]:
    """Each run of rows times its own expert's matrix."""
    if bias is not None:
        raise NotImplementedError("the testbed's experts have no bias")
    (rows,), (matrices,) = x, weight
    ends = (group_list if group_list_type == _RUNNING_TOTALS else group_list.cumsum(0)).tolist()
    result = rows.new_zeros(len(rows), matrices.shape[-1])
    for matrix, start, end in zip(matrices, [0, *ends[:-1]], ends, strict=True):
        result[start:end] = rows[start:end].float() @ matrix.float()
    return [result]


def npu_moe_token_unpermute(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor
) -> Tensor:
    copies = permuted_tokens[sorted_indices].view(*probs.shape, -1)
    return (copies.float() * probs[..., None]).sum(1).to(permuted_tokens.dtype)


OPERATORS = (
    npu_moe_gating_top_k,
    npu_moe_init_routing_v2,
    npu_grouped_matmul,
    npu_moe_token_unpermute,
)
VLLM_ASCEND_OPERATORS = (moe_gating_top_k, npu_moe_init_routing_custom)
