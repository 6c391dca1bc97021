"""Penalties for requests whose distinct tokens and counts the host keeps in pages."""

from __future__ import annotations

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from ascend_patches.kernels.launch import launch, programs_for
from ascend_patches.kernels.penalty_math import is_neutral, penalise

if TYPE_CHECKING:
    from torch import Tensor


@triton.jit(
    do_not_specialize=[
        *("logits", "stride", "work", "drafts", "repetitions", "frequencies", "presences"),
        *("items", "most_drafts"),
    ]
)
def penalise_pages(
    logits, stride, pages, work, drafts, repetitions, frequencies, presences, items, most_drafts,
    PAGE: tl.constexpr,
):  # fmt: skip
    """`work [4, items]` gives each item's row, request, page and the entries that it fills.

    `pages [pages, 2, PAGE]` holds tokens, then counts; a count of -1 marks a token that only a
    draft brings. `drafts [rows, most_drafts]` is padded with -1.
    """
    lanes = tl.arange(0, PAGE)
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        row = tl.load(work + item).to(tl.int64)
        request = tl.load(work + items + item)
        page = pages + tl.load(work + 2 * items + item).to(tl.int64) * (2 * PAGE)
        inside = lanes < tl.load(work + 3 * items + item)
        repetition = tl.load(repetitions + request).to(tl.float32)
        frequency = tl.load(frequencies + request).to(tl.float32)
        presence = tl.load(presences + request).to(tl.float32)
        if is_neutral(repetition, frequency, presence) == 0:
            tokens = tl.load(page + lanes, mask=inside, other=0)
            stored = tl.load(page + PAGE + lanes, mask=inside, other=0).to(tl.float32)
            counts, ids = tl.maximum(stored, 0.0), tokens.to(tl.float32)
            for index in range(most_drafts):
                draft = tl.load(drafts + row * most_drafts + index).to(tl.float32)
                counts += tl.where(ids == draft, 1.0, 0.0)
            cells = logits + row * stride + tokens
            before = tl.load(cells, mask=inside)
            after = penalise(before, counts, stored + 1 + counts, repetition, frequency, presence)
            tl.store(cells, after, mask=inside)


def apply(
    logits: Tensor, pages: Tensor, work: Tensor, drafts: Tensor, strengths: tuple[Tensor, ...]
) -> None:
    items = work.shape[1]
    launch(
        penalise_pages, min(items, programs_for(logits.device)),
        logits, logits.stride(0), pages, work, drafts, *strengths, items, drafts.shape[1],
        pages.shape[2],
    )  # fmt: skip
