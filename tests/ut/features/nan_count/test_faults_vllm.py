"""Each fault is there without its patch, and gone with it."""

import importlib
import sys
from types import ModuleType

import pytest
import torch

import ascend_patches


@pytest.mark.parametrize("extras", ["cann", "ascend"])
def test_the_nan_count_takes_canns_libdevice_and_gives_cudas_back(start, monkeypatch, extras):
    metrics = importlib.import_module("vllm.v1.worker.gpu.metrics.logits")
    cudas, canns = metrics.libdevice, ModuleType("libdevice")
    monkeypatch.setitem(sys.modules, f"triton.language.extra.{extras}.libdevice", canns)
    start(without=["v2_libdevice"])
    assert metrics.libdevice is cudas
    start()
    assert metrics.libdevice is canns
    ascend_patches.revert()
    assert metrics.libdevice is cudas


@pytest.mark.parametrize("profile", ["910b", "310p"])
def test_the_sampler_counts_nans_without_cudas_kernel(start, rules, profile):
    from vllm.v1.worker.gpu.sample import sampler

    start(profile)
    launches = rules(profile)
    logits = torch.tensor([[torch.nan, 0, torch.nan], [torch.inf, 0, -torch.inf]])
    assert sampler.get_num_nans(logits).tolist() == [2, 0]
    assert launches == []
