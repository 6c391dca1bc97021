"""How many NaNs each row of logits holds."""

import torch


def count(logits: torch.Tensor) -> torch.Tensor:
    """Adds in fp32, which is exact up to 16 million. A sum of integers may go to the AI CPU."""
    return (logits != logits).sum(1, dtype=torch.float32).int()
