import functools
import json
import runpy
import sys
from pathlib import Path

import pytest

from ascend_patches.cli.main import main
from ascend_patches.core.registry import loader
from ascend_patches.drift import baseline
from ascend_patches.patching import process
from tests.support.fake_releases import (
    NEWER,
    REGISTRY,
    SITE,
    release,
)

SCRIPT = Path(__file__).parents[3] / "scripts/pin_releases.py"


@pytest.fixture
def pin(tmp_path, monkeypatch):
    """Make the registry and baseline above the built-in ones, with pip seeing only `index`."""
    registry, pins = tmp_path / "registry.yaml", tmp_path / "pins.json"
    registry.write_text(REGISTRY)
    process.manager()
    monkeypatch.setattr(loader, "BUILT_IN", registry)
    monkeypatch.setattr(loader, "_built_in", loader._built_in.__wrapped__)  # uncached
    real_load = baseline.load
    monkeypatch.setattr(baseline, "load", lambda path=pins: real_load(path))
    (tmp_path / "index").mkdir()
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    monkeypatch.delenv("VLLM_VERSION", raising=False)
    monkeypatch.delenv("ASCEND_PATCHES_REGISTRY", raising=False)
    held = tmp_path / "held"
    release(held / "vllm-0.20.0", "0.20.0")
    release(held / "vllm-0.22.0", "0.22.0", sampler=NEWER, kernels="def kernel(): return 1")
    release(held / "vllm-ascend-0.20.0rc1", "0.20.0rc1", "vllm_ascend")

    def pin(*args):
        return runpy.run_path(str(SCRIPT))["main"](
            [*map(str, args), f"--registry={registry}", f"--baseline={pins}"]
        )

    assert pin("--folder", held) == 0
    return pin


@pytest.fixture
def build(tmp_path):
    return functools.partial(release, tmp_path / "build")


@pytest.fixture
def drift(pin, capsys):
    def drift(*args):
        code = main(["drift", *map(str, args), "--json"])
        report = json.loads(capsys.readouterr().out)
        found = {s["symbol"]: s for patch in report["patches"] for s in patch["symbols"]}
        return code, {**report, **found}

    return drift


@pytest.fixture
def refusal(pin, capsys):
    def refusal(*args):
        assert main(["drift", *map(str, args)]) == 2
        return capsys.readouterr().err

    return refusal


@pytest.fixture
def site(tmp_path, monkeypatch, pin):
    (tmp_path / "site.yaml").write_text(SITE)
    monkeypatch.setenv("ASCEND_PATCHES_REGISTRY", str(tmp_path / "site.yaml"))
    installed = release(tmp_path / "installed", "0.20.0")
    monkeypatch.syspath_prepend(installed)
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    return installed
