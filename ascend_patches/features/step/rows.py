"""The step itself, the same for every runner and both back ends."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from ascend_patches.core import runtime
from ascend_patches.features.step import empty_rows
from ascend_patches.features.step.options import OPERATION, Array, Options

# Ids and scores `[rows, 1 + count]`, the token's own first, and its rank `[rows]`.
Logprobs = tuple[Tensor, Tensor, Tensor]
# The release's draw: the seeded rows' filtered logits and their numbers, to a token for each.
Release = Callable[[Tensor, Tensor], Tensor]
# A shorter row is sorted at once. A longer one has more blocks than a core's buffer holds.
KERNEL_VOCABULARIES = range(4096, (1 << 19) + 1)


class Rows(ABC):
    """A step's rows of logits, with their edits and options. The logits are never written to."""

    logits: Tensor
    options: Callable[[], Options]
    seeded: Array | None  # the rows that the release draws, so that a seed keeps its tokens
    scored: Array | bool  # the rows that get logprobs, or whether all do
    block: int  # a row with no top-k draws a block of so many tokens first
    bests: list[Tensor]  # after `draw`: each row's best logit, in any order

    @abstractmethod
    def draw(self, release: Release | None, mode: str) -> Tensor:
        """Return tokens `[rows]`. `mode` is that of the logprobs, or empty if there are none."""

    @abstractmethod
    def score(self, tokens: Tensor, count: int, mode: str) -> Logprobs:
        """A row that is not `scored` gets values that mean nothing."""

    @abstractmethod
    def inputs_of(self, row: int) -> tuple[Tensor, Tensor]:
        """For the audit: the row's edited logits, and the two random numbers of its first try."""


def uses_kernels(vocab: int) -> bool:
    """All ranks have the same answer: the back ends draw different tokens."""
    return vocab in KERNEL_VOCABULARIES and runtime.backend_of(OPERATION) == "triton"


def sample(
    rows: Rows, release: Release | None, count: int | None, mode: str
) -> tuple[Tensor, Logprobs | None]:
    """A token for each row, and with a `count`, their logprobs in vLLM's `mode`.

    A draft token stands if it is the token that its row draws. That is vLLM's rule for drafts
    that come with no probabilities, and has the same rate of acceptance.
    """
    tokens = rows.draw(release, "" if count is None else mode)
    empty_rows.note(rows.bests)
    return tokens, None if count is None else rows.score(tokens, count, mode)


def is_processed(mode: str) -> bool:
    return mode.startswith("processed")


def as_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)
