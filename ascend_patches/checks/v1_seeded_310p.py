from collections.abc import Iterator
from functools import partial

import torch

from ascend_patches.checks.base import Case, Check

_ROWS = 3


def _tokens(rows: list[int | None], device: torch.device) -> list[int]:
    """`rows` says where the request is in each step's batch, if it is there at all."""
    from vllm_ascend._310p.sample.sampler import _random_sample_310p

    generator, tokens = torch.Generator(device).manual_seed(7), []
    for row in rows:
        generators = {} if row is None else {row: generator}
        sampled = _random_sample_310p(torch.ones(_ROWS, 1000, device=device), generators)
        tokens += [] if row is None else [int(sampled[row])]
    return tokens


def _compare(rows: list[int | None], device: torch.device) -> None:
    actual = _tokens(rows, device)
    expected = _tokens([0] * len(actual), device)
    if actual != expected:
        raise AssertionError(f"a seed gave {actual}, and {expected} when left in one row")


def _cases(device: torch.device) -> Iterator[Case]:
    yield Case("a request that changes rows", partial(_compare, [2, 2, 1, 0], device))
    yield Case("a request that sits out a step", partial(_compare, [0, 0, None, 0], device))


CHECK = Check(_cases)
