from collections.abc import Iterator
from functools import partial

import torch

from ascend_patches.harness.checks import Case, Check
from ascend_patches.harness.request import Request
from ascend_patches.harness.runners import Make, drivers_in_use

_VOCAB = 9
_ROWS = {"a row of NaN": torch.nan, "a row of infinity": torch.inf, "every token is banned": 0.0}


def _sample(make: Make, logit: float, drafts: list[int], device: torch.device) -> None:
    """The second request's logits are sound, and leave it one choice."""
    requests = [Request(drafts=drafts, temperature=1.0, seed=0), Request(temperature=1.0)]
    if logit == 0:
        requests[0].allowed_token_ids, requests[0].bad_words = [1], [[1]]
    driver = make(requests, _VOCAB, device)
    logits = torch.full((driver.step_rows, _VOCAB), logit, device=device)
    logits[-1] = -100 * (torch.arange(_VOCAB, device=device) - 4).abs()
    odd, sound = driver.sample(logits)
    if not odd or not all(0 <= token < _VOCAB for token in odd) or sound != [4]:
        raise AssertionError(f"sampled {odd} and {sound} from a vocabulary of {_VOCAB}")


def _cases(device: torch.device) -> Iterator[Case]:
    for runner, make in drivers_in_use(v2_from="0.25").items():
        for row, logit in _ROWS.items():
            for drafts, suffix in (([], ""), ([3], ", with a draft token")):
                name = f"{runner}: {row}{suffix}"
                yield Case(name, partial(_sample, make, logit, drafts, device))


CHECKS = {"real_tokens": Check(_cases)}
