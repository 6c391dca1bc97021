"""Each fault is there without its patch, and gone with it."""

import pytest
import torch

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
