import importlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.patched_host import on_patched_host


def tokens_to_score():
    """Slot 1 has read two tokens and reads two more. Slot 0 starts, with three."""
    importlib.import_module("vllm_ascend._310p.worker.v2.sampler")
    from vllm.v1.worker.gpu.sample.prompt_logprob import get_prompt_logprobs_token_ids

    batch = SimpleNamespace(
        idx_mapping_np=[1, 0], query_start_loc_np=[0, 2, 5], num_computed_prefill_tokens_np=[2, 0]
    )
    prompts = SimpleNamespace(tokens=np.array([range(10, 16), range(20, 26)]))
    return get_prompt_logprobs_token_ids(5, None, torch.tensor([1, 0]), batch, prompts).tolist()


@pytest.mark.vllm(">=0.35")
def test_the_310p_scores_the_token_after_each_one_of_a_prompts_chunk():
    assert on_patched_host("310p", tokens_to_score) == [23, 24, 11, 12, 13]
