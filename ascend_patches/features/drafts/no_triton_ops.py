"""Rejection sampling's acceptance in plain torch, for a chip that cannot run Triton."""

from collections.abc import Sequence

import numpy as np
import torch

from ascend_patches.device.tensors import upload


def expand(values: torch.Tensor, ends: torch.Tensor, rows: int) -> torch.Tensor:
    """Repeat each request's value over its rows. `ends` is the running total of rows."""
    row = torch.arange(rows, device=values.device)
    return values[(row[:, None] >= ends).int().sum(1)]


def verify_at_random(
    drafts: torch.Tensor,
    draft_probs: torch.Tensor | None,
    target_probs: torch.Tensor,
    uniforms: torch.Tensor,
    noise: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return which drafts pass, and what to emit for one that fails. All go by row."""
    columns = drafts.long().clamp(min=0)[:, None]
    if draft_probs is None:
        # The drafter is certain of its token. A placeholder takes nothing away.
        # So wide a scatter would run on the 310P's AI CPU.
        ids = torch.arange(target_probs.shape[1], dtype=torch.int32, device=drafts.device)
        draft_probs = (ids == drafts.int()[:, None]).to(target_probs.dtype)
    proposed, wanted = (probs.gather(1, columns)[:, 0] for probs in (draft_probs, target_probs))
    accepted = (drafts >= 0) & (proposed > 0) & (wanted > 0) & (wanted / proposed >= uniforms)
    return accepted, ((target_probs - draft_probs).clamp(min=0) / noise).argmax(1)


def emit(
    drafts: torch.Tensor,
    accepted: torch.Tensor,
    corrections: torch.Tensor,
    bonus: torch.Tensor,
    draft_counts: Sequence[int],
    most_drafts: int,
) -> torch.Tensor:
    """Give each request its accepted drafts, then a correction or its bonus, then -1."""
    counts, nth = np.array(draft_counts)[:, None], np.arange(most_drafts + 1)
    # Past its drafts, a request points at its bonus, which ends it as a rejection would.
    bonus_places = len(drafts) + np.arange(len(counts))[:, None]
    places = np.where(nth < counts, counts.cumsum(0) - counts + nth, bonus_places)
    where = upload(places, drafts.device)
    tokens = torch.cat(
        (torch.where(accepted, drafts.int(), corrections.int()), bonus.int().view(-1))
    )
    stops = torch.cat((~accepted, accepted.new_ones(len(counts)))).int()[where]
    return torch.where(stops.cumsum(1, dtype=torch.int32) == stops, tokens[where], -1)
