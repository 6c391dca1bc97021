"""Copies a few rows of a live step to the host, for the audit, without waiting for the device."""

from collections.abc import Callable
from typing import Any

import torch

from ascend_patches.harness.checks import misses
from ascend_patches.harness.request import Row
from ascend_patches.harness.scenarios import Reference

ROWS = 4
# The patch function, with its arguments.
Call = Callable[[], Any]
# Returns how many values differ from the reference, or None if there was nothing to compare.
Comparison = Callable[[], int | None]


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
    return misses(after[: len(rows)], reference(before[: len(rows)], rows), ulps=4)


def of_rows(
    call: Call,
    logits: torch.Tensor,
    rows: slice | torch.Tensor,
    reference: Reference,
    describe: Callable[..., list[Row]],
    *tables: torch.Tensor,
) -> Comparison:
    """Audit a call that edits `logits` in place.

    From the copies of `tables`, `describe` says whose the `rows` are. It may leave out the last.
    """
    copies = [download(tensor, logits.device) for tensor in (logits[rows], *tables)]
    call()

    def compare(after: torch.Tensor, before: torch.Tensor, *tables: torch.Tensor) -> int:
        return mismatches(before, after, reference, describe(*tables))

    return later(compare, logits.device, download(logits[rows], logits.device), *copies)
