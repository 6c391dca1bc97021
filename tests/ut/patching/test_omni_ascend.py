"""Beside the real vllm-omni, which tox installs next to the environment and off its path."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ascend_patches
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.patching.process import manager
from tests.support.host import on_host

pytestmark = pytest.mark.vllm_ascend("==0.26.*")
ON_THE_RUNNER = ("v1_grammar_mask", "v1_reduce_sample", "v1_logprobs", "v1_seeded_prefill")


class Sampled(BaseException):
    """Ends `sample_tokens` after the sampler. An Exception would be logged."""


def one_step_of_its_runner():
    """A grammar allows ids 2 and 3, a bias favours 3, and the logprobs' mode is not the default."""
    from vllm.distributed import parallel_state
    from vllm_omni.platforms.npu.worker import npu_ar_model_runner as omni

    def keep(scheduler_output, sampled, logits, *rest):
        raise Sampled(sampled, logits)

    parallel_state._PP = SimpleNamespace(world_size=1)
    driver = V1Driver([Request(logit_bias={3: 5.0}, logprobs=0)], 32)
    runner = object.__new__(type("Bare", (omni.NPUARModelRunner,), {"__getattr__": lambda *_: 0}))
    runner.input_batch, runner.sampler, runner.device = driver.batch, driver.sampler, "cpu"
    runner.speculative_config = runner.rejection_sampler = None
    runner.model_config = SimpleNamespace(logprobs_mode="processed_logits")
    runner._bookkeeping_sync, logits = keep, torch.zeros(1, 32, dtype=torch.float16)
    scheduled = SimpleNamespace(scheduled_spec_decode_tokens={}, total_num_scheduled_tokens=1)
    runner.execute_model_state = omni.ExecuteModelState(
        scheduled, logits, None, None, torch.zeros(1), *[None] * 8
    )
    bitmask = np.array([[0b1100]], np.int32)
    with pytest.raises(Sampled) as ended:
        runner.sample_tokens(
            SimpleNamespace(structured_output_request_ids=["0"], grammar_bitmask=bitmask)
        )
    sampled, masked = ended.value.args
    assert sampled.sampled_token_ids.tolist() == [[3]]
    return {
        "masked in place": masked is logits,
        "in the engine's mode": sampled.logprobs_tensors.logprobs[0, 0].item() == 5,
    }


def rotate_with_its_layer():
    from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

    assert MRotaryEmbedding.__name__ == "OmniMRotaryEmbedding"
    layer = MRotaryEmbedding(16, 16, 32, 10_000, True, torch.float32, [2, 3, 3])
    inputs = (torch.randint(32, (3, 4)), torch.randn(4, 32), torch.randn(4, 16))
    expected = layer.forward_native(*inputs)
    torch.testing.assert_close(layer.forward_oot(*inputs), expected)


def beside_omni(we_come_first):
    def start():
        manager.cache_clear()
        manager().start()

    sys.path.append(str(Path(sys.prefix, "omni")))
    if we_come_first:
        start()
    unpatched = None if we_come_first else one_step_of_its_runner()
    if not we_come_first:
        start()
    patched = one_step_of_its_runner()
    rotate_with_its_layer()
    return unpatched, patched, {record.id: record for record in ascend_patches.status()}


@pytest.mark.parametrize("we_come_first", [True, False])
def test_the_patches_run_in_its_runner_and_its_rotary_layer(we_come_first):
    unpatched, patched, records = on_host("910b", beside_omni, we_come_first)
    assert all(patched.values()), patched
    assert we_come_first or not any(unpatched.values()), unpatched
    assert [record for record in records.values() if record.state == "failed"] == []
    for name in (*ON_THE_RUNNER, "v1_async_history", "mrope"):
        assert (records[name].state, records[name].calls) == ("applied", 1), records[name]
