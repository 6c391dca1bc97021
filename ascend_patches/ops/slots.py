"""A step as the V2 sampler sees it: histories on the device, and rows that point at slots."""

from typing import NamedTuple

import torch

from ascend_patches.ops.tensors import check_logits


class SlotStep(NamedTuple):
    slots: torch.Tensor  # [rows]; a request's rows are adjacent
    inputs: torch.Tensor  # [rows]: a request's last token, then its drafts
    local_positions: torch.Tensor  # [rows]: how many drafts a row follows
    histories: torch.Tensor  # [slots, max length]: prompt, then output
    total_lens: torch.Tensor  # [slots]


def suits_kernels(logits: torch.Tensor, step: SlotStep, vocab: int) -> bool:
    """Check the step, and tell whether its logits have the layout that the kernels assume."""
    check_logits(logits, step.slots.shape[0])
    return logits.shape[1] == vocab and logits.stride(1) == 1


def rehearsals(
    vocab: int, dtypes: list[torch.dtype], histories: torch.Tensor, total_lens: torch.Tensor
) -> list[tuple[torch.Tensor, SlotStep]]:
    """One row for an empty slot 0, in each form that Triton compiles apart."""
    zero = total_lens.new_zeros(1)
    # vLLM pads its vocabulary to a multiple of 64, and may hand on a view of that.
    strides = {vocab, -(-vocab // 64) * 64}
    return [
        (
            total_lens.new_zeros((1, stride), dtype=dtype)[:, :vocab],
            SlotStep(zero.to(slot_type), zero, zero, histories, total_lens),
        )
        for dtype in dtypes
        for stride in strides
        for slot_type in (torch.int32, torch.int64)
    ]
