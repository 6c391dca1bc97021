"""Holds a live request's accepted draft tokens to the reference."""

from typing import Any

import torch

from ascend_patches.features.drafts import reference
from ascend_patches.harness import audits
from ascend_patches.harness.audits import Call, Comparison

# A draft token whose chance is this near to its random number may fall either way.
_SLACK = 1e-3


def of_acceptance(
    call: Call,
    number: int,
    logits: Any,
    draft_logits: Any,
    inputs: Any,
    row_starts: Any,
    positions: Any,
    slots: Any,
    _: Any,
    __: Any,
    temperatures: Any,
    seeds: Any,
    *rest: Any,
    **options: Any,
) -> Comparison | None:
    """Count how many of one request's first draft tokens should have passed."""
    if draft_logits is not None:
        return None
    index, device = number % len(slots), logits.device
    rows = (row_starts[index] + torch.arange(audits.ROWS, device=device)).clamp(max=len(logits) - 1)
    slot = slots[index : index + 1].long()
    wanted = (logits[rows], inputs[rows], positions[rows], row_starts[index : index + 2])
    copies = [audits.download(x, device) for x in (*wanted, temperatures[slot], seeds[slot])]
    copies.append(audits.download(call()[1][index], device))

    def compare(
        logits: Any,
        inputs: Any,
        positions: Any,
        ends: Any,
        temperature: Any,
        seed: Any,
        sampled: Any,
    ) -> int:
        drafts = inputs[1 : int(ends[1] - ends[0])].tolist()
        chances = [
            0.0
            if token < 0
            else float(row.double().softmax(0)[token] if temperature else row.argmax() == token)
            for row, token in zip(logits, drafts, strict=False)
        ]
        fewest, most = (
            reference.accepted([chance * scale for chance in chances], int(seed), int(positions[0]))
            for scale in ((1 - _SLACK, 1 + _SLACK) if temperature else (2, 2))
        )
        return int(not fewest <= min(int(sampled) - 1, len(drafts)) <= most)

    return audits.later(compare, device, *copies)
