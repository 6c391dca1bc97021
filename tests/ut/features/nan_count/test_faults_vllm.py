"""Each fault is there without its patch, and gone with it."""

import importlib
import sys
from types import ModuleType

import pytest
import torch

import ascend_patches
from ascend_patches.features.penalties.check import V2PenaltiesDriver
from ascend_patches.harness.driver import CPU, call_with
from ascend_patches.harness.host_memory import shared_with
from ascend_patches.harness.request import Request
from tests.support.samplers import HAS_V2_STATES


@pytest.mark.parametrize("extras", ["cann", "ascend"])
def test_the_nan_count_takes_canns_libdevice_and_gives_cudas_back(start, monkeypatch, extras):
    metrics = importlib.import_module("vllm.v1.worker.gpu.metrics.logits")
    importlib.import_module(
        "ascend_patches.features.nan_count.kernels"
    )  # it must not keep the mock
    cudas, canns = metrics.libdevice, ModuleType("libdevice")
    monkeypatch.setitem(sys.modules, f"triton.language.extra.{extras}.libdevice", canns)
    start(without=["v2_libdevice"])
    assert metrics.libdevice is cudas
    start()
    assert metrics.libdevice is canns
    ascend_patches.revert()
    assert metrics.libdevice is cudas


@pytest.mark.parametrize(("profile", "kernels"), [("910b", ["count_nans"]), ("310p", [])])
def test_the_sampler_counts_nans_without_cudas_kernel(start, rules, profile, kernels):
    from vllm.v1.worker.gpu.sample import sampler

    start(profile)
    launches = rules(profile)
    logits = torch.tensor([[torch.nan, 0, torch.nan], [torch.inf, 0, -torch.inf]])
    assert sampler.get_num_nans(logits).tolist() == [2, 0]
    assert [launch.kernel for launch in launches] == kernels


@HAS_V2_STATES
@pytest.mark.parametrize("wanted", [True, False])
def test_the_nan_count_is_compiled_at_the_start_if_it_is_wanted(start, rules, monkeypatch, wanted):
    from vllm.config import get_current_vllm_config
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    monkeypatch.setenv("VLLM_COMPUTE_NANS_IN_LOGITS", str(int(wanted)))
    start()
    launches = rules()
    slots = V2PenaltiesDriver([Request([1])], 8, CPU).slots
    sizes = {"max_num_reqs": 1, "vocab_size": 8, "device": CPU}
    with shared_with(CPU):
        call_with(Sampler, vllm_config=get_current_vllm_config(), req_states=slots, **sizes)
    assert ("count_nans" in {launch.kernel for launch in launches}) == wanted
