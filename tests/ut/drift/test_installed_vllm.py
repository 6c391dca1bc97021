"""`ascend-patches drift` on the real vLLM that is installed."""

import json
import shutil
from importlib import metadata
from pathlib import Path

from ascend_patches.cli.main import main

SITE_PACKAGES = Path(metadata.distribution("vllm").locate_file(""))
MODULE = "vllm/v1/worker/gpu/metrics/logits.py"
TARGET = "vllm.v1.worker.gpu.metrics.logits:get_num_nans"
PROMPT_LEN = "vllm.v1.worker.gpu.states:RequestState.prompt_len"


def drift(folder, capsys):
    code = main(["drift", str(folder), "--json"])
    patches = json.loads(capsys.readouterr().out)["patches"]
    used = (one for patch in patches for one in patch["symbols"] if one["state"] != "unused")
    # A patch that only uses a name does not see the change that its target's patch does.
    changed_last = sorted(used, key=lambda one: one["state"] == "changed")
    return code, {found["symbol"]: found for found in changed_last}


def test_the_installed_vllm_is_what_was_pinned(capsys):
    code, found = drift(SITE_PACKAGES / "vllm", capsys)
    assert (code, found[TARGET]["state"]) == (0, "unchanged")


def test_an_edited_copy_is_caught(tmp_path, capsys):
    for source in (SITE_PACKAGES / "vllm").rglob("*.py"):
        copy = tmp_path / source.relative_to(SITE_PACKAGES)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    module = tmp_path / MODULE
    module.write_text(module.read_text().replace("return num_nans", "return num_nans + 1"))
    states = tmp_path / "vllm/v1/worker/gpu/states.py"
    states.write_text(states.read_text().replace("self.prompt_len", "self.prompt_length"))
    code, found = drift(tmp_path, capsys)
    assert code == 1
    assert {name for name in found if found[name]["state"] == "changed"} == {TARGET, PROMPT_LEN}
    assert "+     return num_nans + 1" in found[TARGET]["diff"]
