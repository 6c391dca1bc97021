"""A trial sees neither the server's process groups nor its settings for the samplers."""

import os
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ascend_patches.harness.checks import Model
from ascend_patches.harness.driver import CPU
from ascend_patches.patching.process import manager
from ascend_patches.self_check import run
from ascend_patches.self_check.isolation import as_a_lone_rank
from tests.support.patched_host import on_patched_host

pytestmark = pytest.mark.vllm_ascend("==0.23.*")


def failures_with(setting, isolated, cache):
    from vllm_ascend.ascend_config import get_ascend_config

    os.environ["XDG_CACHE_HOME"] = cache
    setattr(get_ascend_config(), setting, True)
    model = Model(CPU, 200, torch.float16, 128, frozenset(["v1"]))
    with nullcontext() if isolated else mock.patch.object(run, "as_a_lone_rank", nullcontext):
        verdicts = run.afresh(manager(), run._active(manager()).values(), model)
    assert getattr(get_ascend_config(), setting)
    assert verdicts
    return {patch: verdict.failure for patch, verdict in verdicts.items() if verdict.failure}


def test_a_setting_for_the_samplers_fails_no_trial(tmp_path):
    trials = ("310p", failures_with, "enable_reduce_sample")
    assert "v1_top_k_top_p" in on_patched_host(*trials, False, str(tmp_path))
    assert on_patched_host(*trials, True, str(tmp_path)) == {}


def groups_around_a_trial():
    from vllm.distributed import parallel_state as of_vllm
    from vllm_ascend.distributed import parallel_state as of_ascend

    of_vllm._TP = of_ascend._LMTP = group = SimpleNamespace(rank_in_group=1)
    with as_a_lone_rank():
        for get_group in (of_vllm.get_tp_group, of_ascend.get_lmhead_tp_group):
            with pytest.raises(AssertionError, match="not initialized"):
                get_group()
    return of_vllm.get_tp_group() is of_ascend.get_lmhead_tp_group() is group


def test_a_trial_can_reach_no_other_rank():
    assert on_patched_host("310p", groups_around_a_trial)
