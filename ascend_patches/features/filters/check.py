from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ascend_patches.features.filters.reference import kept_by_reference
from ascend_patches.harness import scenarios
from ascend_patches.harness.checks import (
    REPEATS,
    Case,
    Check,
    Model,
    Workload,
    assert_equal,
    listed,
)
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.harness.v2 import v2_driver

Filter = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]


def _of_vllm(*args: Any) -> Tensor:
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

    return apply_top_k_top_p(*args)


def _of_vllm_ascend(*args: Any) -> Tensor:
    from vllm_ascend.sample import sampler

    return getattr(sampler, "_apply_top_k_top_p_pytorch", sampler.apply_top_k_top_p)(*args)


def _inputs(rows: int, vocab: int) -> tuple[Tensor, Tensor, Tensor]:
    """Rounded, so that logits tie as a bf16 model's do."""
    generator = torch.Generator().manual_seed(0)
    ranks = torch.rand(rows, vocab, generator=generator).argsort(dim=-1)
    k = torch.randint(1, 50, (rows,), generator=generator, dtype=torch.int32)
    k[1::4] = vocab
    return (-8.8 * ranks.log1p()).round() / 8, k, 0.05 + 0.9 * torch.rand(rows, generator=generator)


def _compare(
    apply: Filter, rows: int, vocab: int, options: str, device: torch.device, repeats: int = 1
) -> None:
    logits, all_k, all_p = _inputs(rows, vocab)
    k, p = all_k if "top-k" in options else None, all_p if "top-p" in options else None
    own_k, own_p = (None if value is None else value.to(device) for value in (k, p))
    runs = (apply(logits.to(device, copy=True), own_k, own_p) for _ in range(repeats))
    kept = torch.stack([filtered.isfinite().cpu() for filtered in runs])
    # A sum in fp32 may move the edge of top-p a little.
    fewest, most = (
        kept_by_reference(logits, k, None if p is None else p + slack) for slack in (-1e-3, 1e-3)
    )
    if wrong := int(((fewest & ~kept) | (kept & ~most)).sum()):
        raise AssertionError(f"{wrong} tokens are on the wrong side of the cut")


def _cases(apply: Filter, device: torch.device) -> Iterator[Case]:
    for rows, vocab in ((1, 1001), (8, 1001), (scenarios.production_requests(device), 151_936)):
        for options in ("top-k", "top-p", "top-k and top-p"):
            name = f"{options}, {rows} x {vocab:,}"
            yield Case(name, partial(_compare, apply, rows, vocab, options, device))


def _top_k_top_p(apply: Filter, runner: str, timed_rows: int) -> Check:
    def trial(model: Model) -> None:
        repeats = 1 if model.device.type == "cpu" else REPEATS
        _compare(apply, 2, model.vocab, "top-k and top-p", model.device, repeats)

    def workload(model: Model) -> Workload:
        logits, k, p = (value.to(model.device) for value in _inputs(timed_rows, model.vocab))
        return Workload(f"{timed_rows} rows", lambda: apply(logits.clone(), k, p))

    return Check(partial(_cases, apply), workload, compare=trial, when={runner})


def _sample(driver: V1Driver) -> list[list[int]]:
    """Every row favours token 7, so a request says 7 unless its own list forbids that."""
    return driver.sample(torch.arange(8.0, device=driver.device).repeat(driver.step_rows, 1))


def _take_a_vacated_row(device: torch.device) -> None:
    driver = V1Driver([Request(), Request(allowed_token_ids=[3])], 8, device)
    driver.finish(0)
    driver.add(Request())
    assert_equal(_sample(driver), [[3], [7]])


def _swap(device: torch.device) -> None:
    driver = V1Driver([Request(), Request(allowed_token_ids=[3])], 8, device)
    for expected in ([[3], [7]], [[7], [3]]):
        driver.swap(0, 1)
        assert_equal(_sample(driver), expected)


def _judge_drafts(device: torch.device) -> None:
    requests = [Request(drafts=[7]), Request(drafts=[3, 7], allowed_token_ids=[3])]
    assert_equal(_sample(V1Driver(requests, 8, device)), [[7, 7], [3, 3]])


def _in_fp32(request: Request, row: list[float], device: torch.device) -> None:
    """In fp16, token 1 would tie with token 0 and lose."""
    logits = torch.tensor([row], dtype=torch.float16, device=device)
    assert_equal(v2_driver([request], len(row), device).sample(logits), [[1]])


_ALLOWED_TOKENS = listed(
    {
        "a free request takes a vacated row": _take_a_vacated_row,
        "two requests swap rows": _swap,
        "with draft tokens": _judge_drafts,
    }
)
_FP32_LOGITS = listed(
    {
        "a small bias": partial(_in_fp32, Request(logit_bias={1: 0.005}), [32, 32, 0]),
        "a small penalty": partial(
            _in_fp32, Request([2], [0], presence_penalty=0.005), [33, 33, 0]
        ),
        "a low temperature": partial(_in_fp32, Request(temperature=0.01), [700, 800, 0]),
    }
)
CHECKS = {
    "v1_top_k_top_p": _top_k_top_p(_of_vllm_ascend, "v1", 32),
    # Seven rows are the most that the original can filter on Ascend.
    "v2_top_k_top_p": _top_k_top_p(_of_vllm, "v2", 7),
    "v1_allowed_tokens": Check(_ALLOWED_TOKENS),
    "v2_fp32_logits": Check(_FP32_LOGITS),
}
