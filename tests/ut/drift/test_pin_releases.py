"""scripts/pin_releases.py on small made-up releases."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.fake_releases import (
    APPLY,
    NEWER,
    REGISTRY,
    SAMPLER,
    wheel,
)

ROOT = Path(__file__).parents[3]


def test_pinning_keeps_earlier_releases_and_no_source_text(pin, drift, build, tmp_path):
    folder = build("0.21.0", sampler=SAMPLER.replace("sync", "flush"))
    assert drift(folder)[0] == 1
    assert pin(wheel(folder, tmp_path / "vllm.whl"), "--accept") == 0
    assert drift(folder)[0] == drift(tmp_path / "held/vllm-0.20.0")[0] == 0
    assert "logits" not in (tmp_path / "pins.json").read_text()


def test_a_value_that_is_an_imported_function_is_pinned_by_its_code(pin, drift, build):
    folder = build("0.21.0", flags="def HAS_TRITON(): return 1")
    assert pin(folder, "--accept") == drift(folder)[0] == 0
    (folder / "vllm/flags.py").write_text("def HAS_TRITON(): return 2")
    assert drift(folder)[1]["vllm.sampler:HAS_TRITON"]["state"] == "changed"


def test_pinning_says_where_the_registry_is_wrong(pin, build, capsys):
    assert pin(build("0.30.0"), "--accept") == 1
    assert "vLLM 0.30.0, penalties: vllm.late:start is gone" in capsys.readouterr().out


def test_pinning_fetches_a_release_that_lacks_a_new_symbol(pin, tmp_path):
    folder = tmp_path / "held/vllm-ascend-0.20.0rc1"
    (tmp_path / "registry.yaml").write_text(f"{REGISTRY}    watches: [vllm_ascend.runner:step]\n")
    assert pin() == 2
    wheel(folder, tmp_path / "index/vllm_ascend-0.20.0rc1-py3-none-any.whl")
    assert pin() == 0
    assert "vllm_ascend.runner:step" in (tmp_path / "pins.json").read_text()


def test_a_release_with_drift_changes_no_file(pin, build, tmp_path, capsys):
    files = [tmp_path / "registry.yaml", tmp_path / "pins.json"]
    before = [file.read_bytes() for file in files]
    assert pin(build("0.23.0")) == 1
    assert f"changed: {APPLY}" in capsys.readouterr().out
    assert [file.read_bytes() for file in files] == before


def test_one_command_supports_an_unchanged_release(pin, build, tmp_path):
    clone = tmp_path / "clone"
    for folder in ("ascend_patches", "scripts", "docs"):
        shutil.copytree(ROOT / folder, clone / folder)
    for page in ROOT.glob("*.md"):
        shutil.copy(page, clone)
    registry = clone / "ascend_patches/patch_registry.yaml"
    registry.write_text(f"# é\n{REGISTRY}", encoding="utf-8")
    shutil.copy(tmp_path / "pins.json", clone / "ascend_patches/drift_baseline.json")
    new = build("0.23.0", sampler=NEWER, kernels="def kernel(): return 1")

    def run(*args):
        environment = {**os.environ, "PYTHONPATH": str(clone)}
        return subprocess.run([sys.executable, *args], cwd=clone, env=environment).returncode

    assert run("scripts/pin_releases.py", new) == 0
    assert registry.read_text("utf-8") == f"# é\n{REGISTRY}".replace("<0.23", "<0.24")
    assert "0.22.0 0.23.0" in (clone / "ascend_patches/drift_baseline.json").read_text()
    pages = "".join(page.read_text("utf-8") for page in clone.rglob("*.md"))
    assert "| `penalties` | 0.20 to 0.23 |" in pages
    assert run("-m", "ascend_patches", "drift", new) == 0
