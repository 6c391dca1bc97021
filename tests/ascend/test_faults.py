"""Faults of the released samplers that are not about the distribution: each with and without us."""

from types import SimpleNamespace

import pytest
import torch
from ascend_patches_testbed.npu.allocator import early_reuses

from tests.support.ascend_rules import LaunchError, launch_rules
from tests.support.host import on_host
from tests.support.patched_host import on_patched_host
from tests.support.requests import Request
from tests.support.sampling_paths import path
from tests.support.v1_batch import V1Batch
from tests.support.v2_batch import V2Batch

VOCAB = 151_936


def reads_of_reused_noise():
    batch = V1Batch([Request(temperature=0.7)] * 2, 16)
    with early_reuses() as found:
        for _ in range(2):
            batch.step(torch.randn(2, 16))
    return found


@pytest.mark.parametrize(
    ("runner", "profile"), [path("v1", "910b", releases="<0.26"), path("v1", "310p")]
)
def test_the_next_step_cannot_overwrite_noise_that_is_still_to_be_read(runner, profile):
    assert on_host(profile, reads_of_reused_noise)
    assert not on_patched_host(profile, reads_of_reused_noise)


@pytest.mark.vllm_ascend(">=0.26,<0.27")
def test_a_release_that_records_the_stream_needs_no_patch():
    assert not on_host("910b", reads_of_reused_noise)


def greedy_tokens_of_the_last_rows(rows):
    """Only a launch of a few rows is run: all 65,560 programs would take minutes."""
    batch = V2Batch([Request()] * rows, VOCAB)
    logits = torch.zeros(rows, VOCAB)
    logits[-1, 151_000] = 1.0

    def is_small(launch):
        return launch.programs < 1000

    with launch_rules(run=is_small):
        return batch.sample(logits)[-1]


@pytest.mark.vllm_ascend("<0.27,!=0.23.*")
def test_a_batch_of_440_rows_samples():
    with pytest.raises(LaunchError, match=r"less than 65536.*_gumbel_sample_kernel"):
        on_host("910b", greedy_tokens_of_the_last_rows, 440)
    assert on_patched_host("910b", greedy_tokens_of_the_last_rows, 440) == [151_000]


def kernels_of_a_filtered_step(rows):
    batch = V2Batch([Request(temperature=0.7, top_k=4, top_p=0.9)] * rows, 16)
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
