"""The real vllm-ascend, with the labels of its nightly images and of a clone without tags."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch

from ascend_patches.core.facts import release_of
from tests.support.host import on_host
from tests.support.relabel import NIGHTLY, relabel

TRUE = str(release_of(metadata.version("vllm_ascend")))


def labelled(folder, label):
    return {"PYTHONPATH": f"{relabel(folder, label)}{os.pathsep}{os.environ['PYTHONPATH']}"}


def command(*argv, **variables):
    done = subprocess.run(
        [sys.executable, "-m", "ascend_patches", *argv, "--json"],
        env={**os.environ, "ASCEND_PATCHES": "1", **variables},
        stdout=subprocess.PIPE,
    )
    return done.returncode, json.loads(done.stdout)


@pytest.mark.vllm(">=0.23")
@pytest.mark.parametrize(
    ("label", "chip"), [(NIGHTLY, "310p"), ("0.1.dev1", "910b"), ("0.0.0", "310p")]
)
def test_it_gets_the_patches_of_its_true_label(tmp_path, label, chip):
    code, status = command("status", "--device", chip, **labelled(tmp_path, label))
    assert (code, status["warnings"]) == (0, [])
    assert status["patches"] == command("status", "--device", chip)[1]["patches"]
    assert (status["machine"]["vllm_ascend"], status["machine"]["vllm_ascend_label"]) == (
        TRUE,
        label,
    )


@pytest.mark.vllm("==0.23.*")
def test_drift_takes_the_installed_build_for_what_a_start_does(tmp_path):
    code, report = command("drift", **labelled(tmp_path, "0.0.0"))
    examined = report["examined"][1]
    assert (code, examined["version"], examined["release"]) == (0, "0.0.0", TRUE)
    assert report["notes"] == [f"vllm-ascend 0.0.0 (taken for {TRUE}): its code says so."]


def start(folder=None):
    from ascend_patches.patching.process import manager

    if folder:
        sys.path.insert(0, folder)
    manager.cache_clear()
    manager().start()
    return manager()


def states(folder=None):
    manager = start(folder)
    return manager.facts.build("vllm_ascend").label, {r.id: r.state for r in manager.status()}


@pytest.mark.vllm(">=0.26")
@pytest.mark.parametrize("chip", ["310p", "910b"])
def test_a_worker_binds_on_a_nightly_what_it_binds_on_the_release(tmp_path, chip):
    label, on_nightly = on_host(chip, states, str(relabel(tmp_path, NIGHTLY)))
    assert (label, on_nightly) == (NIGHTLY, on_host(chip, states)[1])
    assert "applied" in on_nightly.values()
    assert "failed" not in on_nightly.values()


def rotate(folder):
    manager = start(folder)
    from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

    shape = (128, 128, 64, 1e4, True, torch.float32)
    layer = MRotaryEmbedding(*shape, mrope_section=[24, 20, 20], mrope_interleaved=True)
    positions, q, k = torch.randint(1, 64, (3, 2)), torch.randn(2, 128), torch.randn(2, 128)
    expected = layer.forward_native(positions, q.clone(), k.clone())
    layer(positions, q, k)
    torch.testing.assert_close((q, k), expected)
    of_text = layer.forward_native(positions[0], q.clone(), k.clone())[0]
    torch.testing.assert_close(layer(positions[0], q)[0], of_text)
    return next(record.calls for record in manager.status() if record.id == "mrope")


@pytest.mark.vllm(">=0.35")
def test_mrope_on_a_nightly_rotates_in_place_and_takes_no_key(tmp_path):
    assert on_host("910b", rotate, str(relabel(tmp_path, NIGHTLY))) > 0


def scrape_with_nothing_applied():
    from prometheus_client import generate_latest

    from ascend_patches.server import metrics, rank

    manager = start()
    assert {record.state for record in manager.status()} == {"skipped"}
    assert manager.is_active()
    collector = metrics.Collector()
    collector.engines = {0: (0, [rank.news().report])}
    return generate_latest(collector).decode()


@pytest.mark.vllm(">=0.35")
def test_the_metrics_show_a_lost_patch_though_none_applies():
    untested = {"ASCEND_PATCHES_VLLM": "0.11.0"}
    text = on_host("910b", scrape_with_nothing_applied, env=untested)
    assert 'ascend_patches_fallback{engine="0",patch="request_checks",rank="0"} 1.0' in text
    assert 'vllm_taken_for="0.11.0"' in text
