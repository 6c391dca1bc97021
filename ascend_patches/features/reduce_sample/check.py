"""Two ranks share 100 tokens, as 64 and 36. Each must answer as one rank with all of them does."""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ascend_patches.harness.checks import Case, Check, assert_close, assert_equal
from ascend_patches.harness.replacing import replaced
from ascend_patches.harness.request import Request
from ascend_patches.harness.runners import bare_runner, sample_tokens_until
from ascend_patches.harness.v1 import V1Driver

_VOCAB, _WIDTH = 100, 64


def _shard(logits: Tensor, rank: int) -> Tensor:
    """What vllm-ascend's logits processor gives this rank, from a head that only slices."""
    from vllm_ascend.ops.vocab_parallel_embedding import AscendLogitsProcessor

    own = torch.nn.functional.pad(logits, (0, 2 * _WIDTH - _VOCAB)).chunk(2, dim=1)[rank].clone()
    head = SimpleNamespace(
        quant_method=SimpleNamespace(apply=lambda *args, **kwargs: own),
        num_org_embeddings_per_partition=min(_WIDTH, _VOCAB - rank * _WIDTH),
        shard_indices=SimpleNamespace(num_org_elements_padded=_WIDTH),
    )
    return AscendLogitsProcessor(_VOCAB)._get_logits_normal(logits, head, None)


def _step_of_rank(rank: int, driver: V1Driver, logits: Tensor, sent: list[Tensor]) -> Any:
    """The ranks run in turn: the first leaves what it sends in `sent`, for the second."""
    from vllm.distributed import parallel_state
    from vllm_ascend.ascend_config import get_ascend_config

    def all_gather(tensor: Tensor, dim: int) -> Tensor:
        if rank == 0:
            sent.append(tensor.clone())
        first = sent.pop(0) if rank else tensor
        assert_equal(tensor.shape, first.shape)
        return torch.cat((first, tensor), dim)

    group = SimpleNamespace(rank_in_group=rank, all_gather=all_gather)
    with (
        replaced(parallel_state, "_TP", group),
        replaced(get_ascend_config(), "enable_reduce_sample", True),
    ):
        return sample_tokens_until(
            "_bookkeeping_sync",  # which would need a model
            bare_runner(driver),
            None,
            logits=_shard(logits, rank),
            spec_decode_metadata=driver.spec_metadata,
            scheduler_output=SimpleNamespace(total_num_scheduled_tokens=0),
        )[1]


def _compare(options: list[dict[str, Any]], device: torch.device) -> None:
    def driver() -> V1Driver:
        return V1Driver([Request(**each) for each in options], _VOCAB, device)

    whole, sent = driver(), list[Tensor]()
    # Token 90 is best by far, unless the draw is seeded.
    steepness = 0.1 if "seed" in options[0] else 50
    row = -steepness * (torch.arange(_VOCAB, device=device) - 90.25).abs()
    logits = row.repeat(whole.step_rows, 1)
    expected = whole.step(logits.clone())
    _, actual = (_step_of_rank(rank, driver(), logits, sent) for rank in (0, 1))
    assert_equal(actual.sampled_token_ids.tolist(), expected.sampled_token_ids.tolist())
    if expected.logprobs_tensors:
        assert_close(actual.logprobs_tensors.logprobs, expected.logprobs_tensors.logprobs)


def _compare_beside_an_unused_slot(device: torch.device) -> None:
    """Nothing initialises such a slot, so each rank may find another top-k there."""
    sent, logits = list[Tensor](), -50 * (torch.arange(_VOCAB, device=device) - 90.25).abs()
    for rank in (0, 1):
        driver = V1Driver([Request(temperature=1.0, top_k=5), Request()], _VOCAB, device)
        driver.finish(1)
        driver.batch.top_k_cpu[1] = 10 + rank
        output = _step_of_rank(rank, driver, logits[None], sent)
    assert_equal(output.sampled_token_ids.tolist(), [[90]])


def _cases(device: torch.device) -> Iterator[Case]:
    narrow = {"temperature": 1.0, "top_k": 5}
    table: dict[str, list[dict[str, Any]]] = {
        "greedy, in the last shard": [{}],
        "top-k, in the last shard": [narrow],
        "top-k, with a draft token": [narrow | {"drafts": [90]}],
        "top-k above a shard's width": [narrow | {"top_k": 70}],
        "top-k beside a greedy request": [narrow, {}],
        "logprobs": [{"logprobs": 2}],
        "a seed": [narrow | {"seed": 1}] * 4,
        "allowed_token_ids": [{"allowed_token_ids": [3, 70]}],
        "logit_bias": [{"logit_bias": {91: 100.0}}],
        "min_tokens": [{"min_tokens": 1, "stop_token_ids": [90]}],
    }
    for name, options in table.items():
        yield Case(name, partial(_compare, options, device))
    yield Case("top-k beside an unused slot", partial(_compare_beside_an_unused_slot, device))


CHECKS = {"v1_reduce_sample": Check(_cases)}
