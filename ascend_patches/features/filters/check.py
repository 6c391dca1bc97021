from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ascend_patches.features.filters.reference import kept_by_reference
from ascend_patches.harness import scenarios
from ascend_patches.harness.checks import Case, Check, Workload

Filter = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]


def of_vllm(*args: Any) -> Tensor:
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

    return apply_top_k_top_p(*args)


def of_vllm_ascend(*args: Any) -> Tensor:
    from vllm_ascend.sample import sampler

    return getattr(sampler, "_apply_top_k_top_p_pytorch", sampler.apply_top_k_top_p)(*args)


def _inputs(rows: int, vocab: int) -> tuple[Tensor, Tensor, Tensor]:
    """Rounded, so that logits tie as a bf16 model's do."""
    generator = torch.Generator().manual_seed(0)
    ranks = torch.rand(rows, vocab, generator=generator).argsort(dim=-1)
    k = torch.randint(1, 50, (rows,), generator=generator, dtype=torch.int32)
    k[1::4] = vocab
    return (-8.8 * ranks.log1p()).round() / 8, k, 0.05 + 0.9 * torch.rand(rows, generator=generator)


def compare(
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
            yield Case(name, partial(compare, apply, rows, vocab, options, device))


def _workload(apply: Filter, rows: int, device: torch.device) -> Workload:
    logits, k, p = (value.to(device) for value in _inputs(rows, scenarios.VOCAB))
    return Workload(f"{rows} rows", lambda: apply(logits.clone(), k, p))


CHECKS = {
    "v1_top_k_top_p": Check(
        partial(_cases, of_vllm_ascend), partial(_workload, of_vllm_ascend, 32)
    ),
    # Seven rows are the most that the original can filter on Ascend.
    "v2_top_k_top_p": Check(partial(_cases, of_vllm), partial(_workload, of_vllm, 7)),
}
