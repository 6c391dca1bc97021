"""Holds one row of a live step to the reference, given the random numbers that drew its token."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ascend_patches.features.step import reference, rows
from ascend_patches.features.step.columns import GREEDY_BELOW
from ascend_patches.features.step.empty_rows import BANNED
from ascend_patches.features.step.options import Options
from ascend_patches.harness import audits
from ascend_patches.harness.audits import Call, Comparison
from ascend_patches.harness.replacing import replaced

# Starts the comparison of one row.
Judge = Callable[[int], Comparison]


def of_step(call: Call, number: int, *_: Any, **__: Any) -> Comparison | None:
    """One row, since each costs passes over the vocabulary on the host."""
    with watched() as judges:
        call()
    return judges[0](number) if judges else None


@contextmanager
def watched() -> Iterator[list[Judge]]:
    sample, judges = rows.sample, list[Judge]()

    def noted(drawn: rows.Rows, release: Any, count: int | None, mode: str) -> Any:
        given: list[Tensor] = []

        def keeping(filtered: Tensor, seeded: Tensor) -> Any:
            given.append(filtered.clone())  # the release may write to it
            return release(filtered, seeded)

        tokens, found = sample(drawn, release and keeping, count, mode)
        judges.append(partial(_start, drawn, given, tokens, found, mode))
        return tokens, found

    with replaced(rows, "sample", noted):
        yield judges


def _start(
    drawn: rows.Rows, given: list[Tensor], tokens: Tensor, found: rows.Logprobs | None, mode: str,
    number: int,
) -> Comparison:  # fmt: skip
    row, device = number % len(tokens), tokens.device
    edited, uniforms = drawn.inputs_of(row)
    wanted = {"edited": edited, "token": tokens[row], "uniforms": uniforms}
    if drawn.seeded is not None and row in drawn.seeded:
        wanted["filtered"] = given[0][int(np.searchsorted(drawn.seeded, row))]
    if found and (drawn.scored is True or row in np.atleast_1d(drawn.scored)):
        wanted |= {"raw": drawn.logits[row], "scores": found[1][row], "rank": found[2][row]}
    copies = {name: audits.download(tensor, device) for name, tensor in wanted.items()}
    options = drawn.options().of_rows(np.array([row]))
    return audits.later(partial(_faults, options, drawn.block, mode, **copies), device)


def _faults(
    options: Options, block: int, mode: str, edited: Tensor, token: Tensor, uniforms: Tensor,
    filtered: Tensor | None = None, **logprobs: Tensor,
) -> int:  # fmt: skip
    faults, said = 0, int(token)
    if not edited.float().nan_to_num(-torch.inf).max() > BANNED:  # no token is the right one
        return int(not 0 <= said < len(edited) and filtered is None)
    if filtered is not None:
        shares = filtered.double().softmax(0)
        edges = (reference.probabilities(edited[None], options, s)[0] for s in reference.SLACKS)
        faults += all((shares - expected).abs().sum() > 2e-3 for expected in edges)
        if said < 0:  # it follows a rejected draft token
            return faults
    noise = uniforms if filtered is None else None
    faults += not reference.is_right(edited, options, said, noise, block)
    if logprobs and not (faults or edited.isnan().any()):
        own = (said, float(logprobs["scores"][0]), int(logprobs["rank"]), mode)
        meant = _processed(edited, options) if rows.is_processed(mode) else [logprobs["raw"]]
        faults += not reference.logprob_is_right(list(meant), *own)
    return faults


def _processed(edited: Tensor, options: Options) -> Iterator[Tensor]:
    if options.temperature[0] < GREEDY_BELOW:
        yield edited
        return
    for slack in reference.SLACKS:
        is_kept = reference.probabilities(edited[None], options, slack)[0] > 0
        yield (edited.double() / float(options.temperature[0])).where(is_kept, -torch.inf)
