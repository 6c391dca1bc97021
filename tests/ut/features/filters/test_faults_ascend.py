"""Each fault is there without its patch, and gone with it."""

from types import SimpleNamespace

import pytest
import torch

from ascend_patches.harness.request import Request
from ascend_patches.harness.v2 import v2_driver
from tests.support.ascend_rules import launch_rules
from tests.support.host import on_host
from tests.support.patched_host import on_patched_host


def kernels_of_a_filtered_step(rows):
    batch = v2_driver([Request(temperature=0.7, top_k=4, top_p=0.9)] * rows, 16)
    with launch_rules(run=lambda launch: launch.kernel != "_topk_topp_kernel") as launches:
        batch.step(torch.randn(rows, 16))
    return {launch.kernel for launch in launches}


@pytest.mark.vllm_ascend(">=0.25,<0.27")
def test_top_k_and_top_p_avoid_the_kernel_that_ascend_cannot_compile():
    assert "_topk_topp_kernel" not in on_host("910b", kernels_of_a_filtered_step, 7)
    assert "_topk_topp_kernel" in on_host("910b", kernels_of_a_filtered_step, 8)
    assert "_topk_topp_kernel" not in on_patched_host("910b", kernels_of_a_filtered_step, 8)


@pytest.mark.vllm_ascend(">=0.18,<0.19")
def test_top_k_and_top_p_do_not_ask_for_a_gpus_core_count():
    with pytest.raises(NotImplementedError, match="num_compute_units"):
        on_host("910b", kernels_of_a_filtered_step, 8)
    assert "_gumbel_sample_kernel" in on_patched_host("910b", kernels_of_a_filtered_step, 8)


def candidates_kept_on_one_rank():
    from vllm_ascend.sample import sampler

    sampler.get_ascend_config().enable_reduce_sample = True
    group = SimpleNamespace(rank_in_group=0, all_gather=lambda tensor, dim: tensor)
    sampler.get_tp_group = lambda: group
    logits = torch.tensor([[0.1, 0.4, 0.05, 0.3, 0.15]]).log()
    scores, ids = sampler.apply_top_k_top_p(logits, torch.tensor([2]), torch.tensor([0.5]), 4)
    return ids[scores.isfinite()].tolist()


@pytest.mark.vllm_ascend(">=0.20,<0.27")
def test_top_p_follows_top_k_on_a_sharded_vocabulary_too():
    assert on_host("310p", candidates_kept_on_one_rank) == [1, 3]
    assert on_patched_host("310p", candidates_kept_on_one_rank) == [1]
