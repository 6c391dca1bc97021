"""Copies a few rows of a live step to the host, for the audit, without waiting for the device."""

from collections.abc import Callable
from typing import Any

import torch

from ascend_patches.harness.request import Request, Row
from ascend_patches.harness.scenarios import Reference
from ascend_patches.harness.trials import misses
from ascend_patches.patching.audit import Comparison

ROWS = 4


def later(
    compare: Callable[..., int | None], device: torch.device, *copies: torch.Tensor
) -> Comparison:
    """`copies` come from `download`, and `compare` gets them once they have arrived."""
    arrived = None
    if device.type != "cpu":
        arrived = torch.get_device_module(device).Event()
        arrived.record()

    def comparison() -> int | None:
        if arrived is not None:
            torch.get_device_module(device).set_device(device)  # each thread has its own
            arrived.synchronize()
        return compare(*copies)

    return comparison


def download(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Kernels write some host memory in place, so even that goes through the device's queue."""
    return tensor.to(device, non_blocking=True).to("cpu", non_blocking=True, copy=True)


def mismatches(
    before: torch.Tensor, after: torch.Tensor, reference: Reference, rows: list[Row]
) -> int:
    expected = reference(before, rows)
    both_nan = after.isnan() & expected.isnan()
    return int(misses(after.masked_fill(both_nan, 0), expected.masked_fill(both_nan, 0), ulps=4))


def of_v2_request(
    call: Callable[[], object],
    slots: Any,
    slot: int,
    logits: torch.Tensor,
    step: tuple[torch.Tensor, torch.Tensor],
    reference: Reference,
    options: Callable[..., dict[str, Any]],
    *tables: torch.Tensor,
) -> Comparison:
    """Audit the first rows of the request in `slot`. `options` gets the copies of `tables`."""
    device, (row_slots, inputs) = logits.device, step
    # Only the device knows where the request's rows are.
    wanted = (row_slots == slot).float().argmax() + torch.arange(ROWS, device=device)
    rows, prompt_length = wanted.clamp(max=len(logits) - 1), int(slots.prompt_len.np[slot])
    is_its = (row_slots[rows] == slot) & (rows == wanted)
    history = (slots.all_token_ids.gpu[slot], slots.total_len.gpu[slot])
    copies = [download(x, device) for x in (logits[rows], is_its, inputs[rows], *history, *tables)]
    call()

    def compare(
        after: Any, before: Any, its: Any, inputs: Any, tokens: Any, total: Any, *tables: Any
    ) -> int:
        said, count = tokens[: int(total)].tolist(), int(its.sum())
        request = Request(
            said[:prompt_length], said[prompt_length:], inputs[1:count].tolist(), **options(*tables)
        )
        return mismatches(
            before[:count], after[:count], reference, [(request, n) for n in range(count)]
        )

    return later(compare, device, download(logits[rows], device), *copies)
