"""Each fault is there without its patch, and gone with it."""

import pytest
import torch

from ascend_patches.features.filters.ops import keep_top
from tests.support.samplers import record_of


@pytest.mark.vllm(">=0.17")
def test_top_k_and_top_p_launch_no_kernel(start, rules):
    from vllm.v1.sample.ops import topk_topp_sampler

    start()
    launches = rules()
    logits = torch.tensor([[0.1, 0.4, 0.05, 0.3, 0.15]] * 8).log()
    kept = topk_topp_sampler.apply_top_k_top_p(logits, torch.full((8,), 2), torch.full((8,), 0.5))
    assert kept.isfinite().nonzero()[:, 1].tolist() == [1] * 8
    assert (launches, record_of("v2_top_k_top_p").calls) == ([], 1)


@pytest.mark.vllm(">=0.17")
def test_bf16_logits_keep_as_many_tokens_as_in_vllms_torch_filter():
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits = (torch.randn(200, 2000) * 2 + 16).bfloat16().float()
    k, p = torch.full((200,), 20), torch.full((200,), 0.8)
    ours, theirs = (f(logits.clone(), k, p) for f in (keep_top, apply_top_k_top_p_pytorch))
    assert torch.equal(ours.sort().values, theirs.sort().values)
