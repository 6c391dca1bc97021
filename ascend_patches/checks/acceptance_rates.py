"""A target model whose every row is the same, so that a draft's chance is known."""

import math

import torch

VOCAB, DRAFT, DRAFTS, CHANCE = 16, 7, 3, 0.6


def logits(rows: int, device: torch.device) -> torch.Tensor:
    row = torch.full((VOCAB,), (1 - CHANCE) / (VOCAB - 1))
    row[DRAFT] = CHANCE
    return row.log().repeat(rows, 1).to(device)


def requests(device: torch.device) -> int:
    """Enough to tell the right rate from the releases' wrong ones, even in the interpreter."""
    return 150 if device.type == "cpu" else 400


def assert_accepted_by_chance(accepted: torch.Tensor) -> None:
    """`accepted` holds how many of its drafts each request kept."""
    for count in range(1, DRAFTS + 1):
        rate, chance = (accepted >= count).float().mean().item(), CHANCE**count
        if abs(rate - chance) > 4.5 * math.sqrt(chance * (1 - chance) / len(accepted)):
            raise AssertionError(f"{rate:.0%} of requests kept {count} drafts, not {chance:.0%}")
