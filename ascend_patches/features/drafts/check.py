import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from ascend_patches.core import runtime
from ascend_patches.features.drafts import reference
from ascend_patches.features.drafts.audit import of_acceptance
from ascend_patches.features.drafts.ops import Drafts, Scores, Verdict, accept
from ascend_patches.harness import scenarios
from ascend_patches.harness.checks import (
    REPEATS,
    Case,
    Check,
    Model,
    Workload,
    assert_equal,
    assert_runs,
    float_dtypes,
    listed,
)
from ascend_patches.harness.replacing import replaced
from ascend_patches.harness.request import Request
from ascend_patches.harness.runners import Make, drivers_in_use
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.harness.v2 import v2_driver

_VOCAB, _DRAFT, _DRAFTS, _CHANCE = 16, 7, 3, 0.6
# A draft model's own chance of the token that it drew, and how many logits share a summary.
_DRAFT_CHANCE, _BLOCK = 0.9, 8192
_ODD_VOCAB = 9
_ODD_ROWS = {
    "a row of NaN": torch.nan,
    "a row of infinity": torch.inf,
    "every token is banned": 0.0,
}


def _step(
    make: Make, counts: list[int], device: torch.device, **options: Any
) -> Callable[[], list[list[int]]]:
    """Every row of the target model is the same, so a draft token's chance is known."""
    requests = [Request(drafts=[_DRAFT] * count, **options) for count in counts]
    driver = make(requests, _VOCAB, device)
    row = torch.full((_VOCAB,), (1 - _CHANCE) / (_VOCAB - 1))
    row[_DRAFT] = _CHANCE
    logits = row.log().repeat(driver.step_rows, 1).to(device)
    return lambda: driver.sample(logits.clone())


def _count_accepted(make: Make, device: torch.device) -> None:
    torch.manual_seed(0)
    np.random.seed(0)  # V2 draws its requests' seeds from here
    # Enough to tell the right rate from the releases' wrong ones, even in the interpreter.
    requests = 150 if device.type == "cpu" else 400
    sampled = _step(make, [_DRAFTS] * requests, device, temperature=1.0)()
    for count in range(1, _DRAFTS + 1):
        rate, chance = sum(len(tokens) > count for tokens in sampled) / requests, _CHANCE**count
        if abs(rate - chance) > 4.5 * math.sqrt(chance * (1 - chance) / requests):
            raise AssertionError(f"{rate:.0%} of requests kept {count} drafts, not {chance:.0%}")


def _keep_the_best(make: Make, device: torch.device) -> None:
    sampled = _step(make, [_DRAFTS] * 3, device)()
    assert_equal(sampled, [[_DRAFT] * (_DRAFTS + 1)] * 3)


def _compare_with_alone(device: torch.device) -> None:
    steps = (_step(V1Driver, n, device, temperature=1.0, seed=7) for n in ([0], [0, 2]))
    alone, in_company = ([step()[0] for _ in range(16)] for step in steps)
    if alone != in_company:
        raise AssertionError(f"a seed gave {alone} alone, and {in_company} beside drafts")


def _acceptance_cases(make: Make, device: torch.device) -> Iterator[Case]:
    yield Case("how often three drafts are accepted", partial(_count_accepted, make, device))
    yield Case("greedy requests keep the best drafts", partial(_keep_the_best, make, device))


def _workload(make: Make, model: Model, seed: int | None = 0) -> Workload:
    step = _step(make, [0, _DRAFTS] * 16, model.device, temperature=1.0, seed=seed)
    return Workload(f"32 {'un' * (seed is None)}seeded requests, half with drafts", step)


def _accepting(
    model: Model, dtype: torch.dtype, requests: int, drawn: bool = False
) -> Callable[[], list[torch.Tensor]]:
    """V2's operation alone, at the model's shapes. Token 0 is always the draft token."""
    rows, blocks = requests * (_DRAFTS + 1), -(-model.vocab // _BLOCK)

    def full(value: float, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.full(shape, value, dtype=dtype, device=model.device)

    def scores(chance: float, dtype: torch.dtype, *shape: int) -> Scores:
        logits = full(-torch.inf, dtype, *shape, model.vocab)
        maxima = full(-torch.inf, torch.float32, rows, blocks)
        logits[..., 0], logits[..., 1], maxima[:, 0] = math.log(chance), math.log(1 - chance), 0
        return Scores(logits, maxima, maxima.exp(), full(0, torch.int64, rows, blocks))

    target = scores(_CHANCE, dtype, rows)
    draft = scores(_DRAFT_CHANCE, torch.float32, requests, _DRAFTS) if drawn else None
    slots = torch.arange(requests + 1, dtype=torch.int32, device=model.device)
    drafts = Drafts(
        full(0, torch.int32, rows),
        torch.arange(rows, device=model.device),
        slots * (_DRAFTS + 1),
        slots[:-1],
        (slots > 0).float(),  # the first request is greedy
        slots.long(),
    )

    def run() -> list[torch.Tensor]:
        # The last entry is a guard.
        accepted, lse = full(-1, torch.int32, requests + 1), full(0, torch.float32, requests)
        tokens = full(0, torch.int64, requests, _DRAFTS + 1)
        runtime.count_call("v2_draft_acceptance")
        accept(drafts, target, draft, Verdict(tokens, accepted[:-1], lse, lse.clone()))
        return [accepted]

    return run


def _trial(model: Model, drawn: bool = False, repeats: int = REPEATS) -> None:
    requests = 4 if model.device.type == "cpu" else 48
    for dtype in {torch.float32, model.dtype}:
        rounded = math.exp(torch.tensor(math.log(_CHANCE), dtype=dtype))
        chances = [rounded / (_DRAFT_CHANCE if drawn else 1)] * _DRAFTS
        at_random = (reference.accepted(chances, n, n * (_DRAFTS + 1)) for n in range(1, requests))
        run = _accepting(model, dtype, requests, drawn)
        assert_runs([run() for _ in range(repeats)], [torch.tensor([_DRAFTS, *at_random, -1])])


def _trial_workload(model: Model) -> Workload:
    return Workload(f"{model.requests} requests", _accepting(model, torch.float32, model.requests))


def _v2_cases(device: torch.device) -> Iterator[Case]:
    yield from _acceptance_cases(v2_driver, device)
    for dtype in float_dtypes()[1:]:
        run = partial(_trial, Model(device, scenarios.VOCAB, dtype, 0), drawn=True, repeats=1)
        yield Case(f"draft tokens drawn at random, {dtype}", run)


def _stay_in_bounds(device: torch.device, draws_ahead: bool = False) -> None:
    drafts: list[list[int]] = [[3, 3], [], [1]]
    driver = V1Driver([Request(drafts=each, temperature=0.7, seed=0) for each in drafts], 4, device)
    if draws_ahead:
        driver.sampler.do_async_exponential(driver.step_rows, driver.vocab, {})
    row = torch.tensor([-100.0, -100, -100, 0], device=device)
    assert_equal(driver.sample(row.repeat(driver.step_rows, 1)), [[3, 3, 3], [3], [3]])


def _bounds_cases(device: torch.device) -> Iterator[Case]:
    from vllm_ascend.ascend_config import get_ascend_config
    from vllm_ascend.sample.sampler import AscendSampler

    def draw_noise_early() -> None:
        with replaced(get_ascend_config(), "enable_async_exponential", True):
            _stay_in_bounds(device, draws_ahead=True)

    yield Case("requests with 2, 0 and 1 draft tokens", partial(_stay_in_bounds, device))
    if hasattr(AscendSampler, "do_async_exponential"):
        yield Case("with enable_async_exponential", draw_noise_early)


def _follow_one_token(count: int, vocab: int, temperature: float, device: torch.device) -> None:
    """Each row leaves one token possible, so sampling at random has one right answer too."""
    rng = random.Random(0)
    requests, targets, expected = [], [], []
    for index in range(count):
        wanted = [rng.randrange(vocab) for _ in range((2, 0, 3)[index % 3] + 1)]
        drafts = [token if rng.random() < 0.7 else (token + 1) % vocab for token in wanted[:-1]]
        agreed = next((n for n, draft in enumerate(drafts) if draft != wanted[n]), len(drafts))
        requests.append(Request([0], [], drafts, temperature=temperature, top_k=5))
        targets += wanted
        expected.append(wanted[: agreed + 1])
    logits = torch.full((len(targets), vocab), -torch.inf)
    logits[range(len(targets)), targets] = 0
    actual = V1Driver(requests, vocab, device).sample(logits.to(device))
    if actual != expected:
        raise AssertionError(f"sampled {actual[:8]}, not {expected[:8]}")


def _no_triton_cases(device: torch.device) -> Iterator[Case]:
    for style, temperature in (("greedy", 0.0), ("random", 0.7)):
        for count, vocab in ((3, 100), (32, 151_936)):
            name = f"{style}, {count} requests, {vocab:,} ids"
            yield Case(name, partial(_follow_one_token, count, vocab, temperature, device))


def _sample_an_odd_row(make: Make, logit: float, drafts: list[int], device: torch.device) -> None:
    """The second request's logits are sound, and leave it one choice."""
    requests = [Request(drafts=drafts, temperature=1.0, seed=0), Request(temperature=1.0)]
    if logit == 0:
        requests[0].allowed_token_ids, requests[0].bad_words = [1], [[1]]
    driver = make(requests, _ODD_VOCAB, device)
    logits = torch.full((driver.step_rows, _ODD_VOCAB), logit, device=device)
    logits[-1] = -100 * (torch.arange(_ODD_VOCAB, device=device) - 4).abs()
    odd, sound = driver.sample(logits)
    if not odd or not all(0 <= token < _ODD_VOCAB for token in odd) or sound != [4]:
        raise AssertionError(f"sampled {odd} and {sound} from a vocabulary of {_ODD_VOCAB}")


def _real_token_cases(device: torch.device) -> Iterator[Case]:
    for runner, make in drivers_in_use(v2_when="v2_is_mature").items():
        for row, logit in _ODD_ROWS.items():
            for drafts, suffix in (([], ""), ([3], ", with a draft token")):
                name = f"{runner}: {row}{suffix}"
                yield Case(name, partial(_sample_an_odd_row, make, logit, drafts, device))


CHECKS = {
    "v1_draft_acceptance": Check(
        partial(_acceptance_cases, V1Driver), partial(_workload, V1Driver)
    ),
    "v1_seeded_recovery": Check(
        listed({"a seeded request beside one with drafts": _compare_with_alone}),
        partial(_workload, V1Driver),
    ),
    "v2_draft_acceptance": Check(
        _v2_cases,
        partial(_workload, v2_driver, seed=None),  # v2_seeded_drafts serves those with a seed
        compare=_trial,
        when={"v2", "drafts"},
        timed_in_trial=_trial_workload,
        auditors={"v2:rejection_sample": of_acceptance},
    ),
    "v1_draft_bounds": Check(_bounds_cases),
    "v1_no_triton": Check(_no_triton_cases),
    "real_tokens": Check(_real_token_cases),
}
