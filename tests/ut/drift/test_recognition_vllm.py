"""The real vLLM's source, under other version numbers and with a vendor's edits."""

import shutil
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest

from ascend_patches.core.facts import Facts, release_of
from ascend_patches.core.gates import decide_all
from ascend_patches.core.profiles import PROFILES
from ascend_patches.core.registry import loader
from ascend_patches.core.settings import Settings
from ascend_patches.drift import recognition
from ascend_patches.drift.package import Package
from ascend_patches.patching import detect

pytestmark = pytest.mark.vllm(">=0.26")
TRUE = metadata.version("vllm")
PATCHES = {patch.id: patch for patch in loader.load()}
PENALTIES = "vllm/v1/worker/gpu/sample/penalties.py"


@pytest.fixture
def start(monkeypatch):
    """The facts of a start with this label, and each patch's decision."""

    def start(label):
        monkeypatch.setattr(detect, "installed_version", lambda name: label * (name == "vllm"))
        (build,) = detect.installed_builds({})
        facts = Facts(build.release, PROFILES["910b"], builds=(build,))
        return facts, decide_all(PATCHES.values(), facts, Settings())

    return start


@pytest.fixture
def edit(tmp_path, monkeypatch):
    def edit(file, old, new):
        source = Path(metadata.distribution("vllm").locate_file("vllm"))
        shutil.copytree(source, tmp_path / "vllm", copy_function=lambda a, b: Path(b).symlink_to(a))
        text = (tmp_path / file).read_text()
        assert old in text
        (tmp_path / file).unlink()
        (tmp_path / file).write_text(text.replace(old, new))
        monkeypatch.setattr(recognition, "installed", lambda name: Package(name, None, tmp_path))

    return edit


def targets(decisions):
    return {name: (decision.targets, decision.loss) for name, decision in decisions.items()}


@pytest.mark.parametrize("label", ["dev", "0.1.dev1+g1a2b3c", "0.19.1rc2.dev39", "9.0.0"])
def test_it_gets_the_patches_of_its_true_label(start, label):
    facts, decisions = start(label)
    assert targets(decisions) == targets(start(TRUE)[1])
    assert facts.builds[0].pin == release_of(TRUE)
    # Only the newest pinned code can be a later release's too.
    is_newest = facts.builds[0].pin == max(recognition.baseline.load()["vllm"])
    assert str(facts.vllm) == (label if label == "9.0.0" and is_newest else TRUE)


@pytest.mark.parametrize("label", [f"{TRUE}+vendor", "9.0.0"])
def test_an_edit_holds_back_only_the_patch_that_relies_on_it(start, edit, label):
    before = targets(start(TRUE)[1])
    edit(PENALTIES, "self._new_penalties_reqs", "self._joined")
    facts, decisions = start(label)
    assert [name for name, now in targets(decisions).items() if now != before[name]] == [
        "v2_penalties"
    ]
    assert f"has changed in vLLM {label}" in decisions["v2_penalties"].loss
    forced = decide_all(PATCHES.values(), facts, Settings(forced=frozenset(["v2_penalties"])))
    assert forced["v2_penalties"].state == "pending"


def test_a_patch_knows_whether_its_code_is_as_pinned_even_behind_a_plain_label(start, edit):
    facts, _ = start(TRUE)
    assert recognition.is_as_pinned(PATCHES["v2_penalties"], facts)
    assert not recognition.is_as_pinned(PATCHES["launch_grid"], facts)  # it is Triton's code
    assert not recognition.is_as_pinned(replace(PATCHES["mrope"], source=Path("site")), facts)
    edit(PENALTIES, "import torch", "import (")
    assert not recognition.is_as_pinned(PATCHES["v2_penalties"], facts)
    assert recognition.is_as_pinned(PATCHES["v2_bad_words"], facts)
