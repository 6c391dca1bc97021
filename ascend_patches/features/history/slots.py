"""Requests as the V2 sampler sees them: histories on the device, and rows that point at slots."""

from typing import NamedTuple

import torch

from ascend_patches.device.tensors import check_logits


class Histories(NamedTuple):
    """The owner keeps both up to date, in place."""

    tokens: torch.Tensor  # [slots, max length]: prompt, then output
    lengths: torch.Tensor  # [slots]


# Three tensors `[rows]`, with a request's rows adjacent: each row's slot; the request's last token
# and then its drafts; and how many drafts each row follows.
Step = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def suits_kernels(logits: torch.Tensor, step: Step, vocab: int) -> bool:
    """Check the step, and tell whether it has rows, in the layout that the kernels assume."""
    rows = step[0].numel()
    if logits.shape == (rows, vocab):
        return rows > 0 and logits.stride(1) == 1
    check_logits(logits, rows)
    return False


def warm_up_steps(
    vocab: int, dtypes: list[torch.dtype], device: torch.device
) -> list[tuple[torch.Tensor, Step]]:
    """One row for an empty slot 0, in each form that Triton compiles apart."""
    zero = torch.zeros(1, dtype=torch.int32, device=device)
    # vLLM pads its vocabulary to a multiple of 64, and may hand on a view of that.
    strides = {vocab, -(-vocab // 64) * 64}
    return [
        (zero.new_zeros((1, stride), dtype=dtype)[:, :vocab], (zero.to(slot_type), zero, zero))
        for dtype in dtypes
        for stride in strides
        for slot_type in (torch.int32, torch.int64)
    ]
