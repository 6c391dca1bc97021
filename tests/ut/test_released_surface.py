"""What earlier releases promised: their gate decisions, and their public names.

Add to these records; change one only to correct a wrong result.
"""

import dataclasses
import itertools
import re

import pytest
import yaml
from packaging.specifiers import SpecifierSet
from packaging.version import Version

import ascend_patches
from ascend_patches.core.facts import Facts
from ascend_patches.core.gates import decide
from ascend_patches.core.profiles import PROFILES, UNKNOWN_ASCEND
from ascend_patches.core.registry import loader
from ascend_patches.core.settings import Settings, parse
from tests.support.world import FIXTURES
from tests.ut.remote.fake_server import Fake

PATCHES = {patch.id: patch for patch in loader.load()}
MINORS = range(12, 38)
CHIPS = {
    **PROFILES,
    "unknown": UNKNOWN_ASCEND,
    "910b-no-triton": dataclasses.replace(
        PROFILES["910b"], capabilities=PROFILES["910b"].capabilities - {"triton"}
    ),
}
# How far vllm-ascend's number is behind vLLM's.
PLUGINS = {"alone": None, "with vllm-ascend": 0, "with an older vllm-ascend": 1}
RECORDED = yaml.safe_load((FIXTURES / "gate_decisions.yaml").read_bytes())


def releases_patched(patch, chip, lag, settings):
    def applies(minor):
        plugin = None if lag is None else Version(f"0.{minor - lag}.0")
        facts = Facts(Version(f"0.{minor}.0"), CHIPS[chip], plugin)
        return decide(patch, facts, settings).state == "pending"

    runs = [list(run) for applied, run in itertools.groupby(MINORS, applies) if applied]
    return ", ".join(f"0.{run[0]} to 0.{run[-1]}" for run in runs) or "none"


def decisions_of(patch):
    """By plugin and toggle: the releases that are patched, and on which chips."""
    found = {}
    for (name, lag), forced in itertools.product(PLUGINS.items(), (False, True)):
        settings = Settings(forced=frozenset([patch.id] * forced))
        chips = {}
        for chip in CHIPS:
            chips.setdefault(releases_patched(patch, chip, lag, settings), []).append(chip)
        found[name + ", forced" * forced] = {" ".join(c): runs for runs, c in chips.items()}
    return found


@pytest.mark.parametrize("patch_id", RECORDED)
def test_a_released_patch_keeps_its_id_and_its_gate_decisions(patch_id):
    # Supporting a newer release widens the tested range, which changes no earlier decision.
    tested = dict.fromkeys(("tested_vllm", "tested_vllm_ascend"), SpecifierSet(">=0.13,<0.36"))
    assert decisions_of(dataclasses.replace(PATCHES[patch_id], **tested)) == RECORDED[patch_id]


def test_the_python_interface_is_kept():
    assert set(ascend_patches.__all__) == {"PatchError", "PatchStatus", "revert", "status"}
    assert issubclass(ascend_patches.PatchError, RuntimeError)
    record = ascend_patches.PatchStatus("mine", "applied", "why", 3, "torch")
    fields = (record.id, record.state, record.reason, record.calls, record.backend)
    assert fields == ("mine", "applied", "why", 3, "torch")
    assert ascend_patches.PatchStatus(id="mine", state="pending", reason="why").calls == 0


@pytest.mark.parametrize("device", ["910b", "910c", "950", "310p", "cuda", "cpu"])
def test_the_variables_and_profiles_are_kept(device):
    environ = {
        "ASCEND_PATCHES": "yes",
        "ASCEND_PATCHES_STRICT": "On",
        "ASCEND_PATCHES_DEVICE": device,
        "ASCEND_PATCHES_REGISTRY": "",
        "ASCEND_PATCHES_TUNING": "tuning.json",
        "ASCEND_PATCHES_LIVE_DIR": "/run",
        **{f"ASCEND_PATCH_{name.upper()}": "off" for name in RECORDED},
    }
    settings = parse(environ, PATCHES.values())
    assert (settings.enabled, settings.strict, settings.device.name) == (True, True, device)
    assert settings.switched_off == set(RECORDED)


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("status", "--json --all --live --all-users --vllm --device --vllm-ascend --cann"),
        ("explain", "--json ID --vllm --device --vllm-ascend --cann"),
        ("verify", "--json ID --url --model --logprobs-mode --idle"),
        ("bench", "--json ID --save"),
        ("disable", "--json ID"),
        ("enable", "--json ID"),
        ("diagnose", "--json FILE --vllm --device --vllm-ascend --cann"),
        ("report", "--json --output"),
        ("drift", "--json --against"),
    ],
)
def test_the_commands_and_their_options_are_kept(bare, capsys, command, options):
    with pytest.raises(SystemExit, match="0"):
        bare.cli(command, "--help")
    usage = re.findall(r"[\w-]+", capsys.readouterr().out)
    assert [option for option in options.split() if option not in usage] == []


def keys(text):
    return set(text.split())


def test_the_json_keys_are_kept(bare):
    status = bare.json("status", "--vllm", "0.26.0", "--device", "910b")
    assert status.keys() >= keys("patches machine warnings")
    assert status["patches"][0].keys() >= keys("id state reason calls backend")
    assert status["machine"].keys() >= keys("vllm vllm_ascend profile chip cann")
    assert bare.json("status", "--live").keys() >= keys("workers")
    assert bare.json("explain", "mrope").keys() >= keys(
        "id state reason symptom why notes upstream remove_when toggle vllm vllm_ascend cann "
        "needs without targets registry"
    )


def test_the_json_keys_of_a_servers_check_are_kept(bare, mocker):
    mocker.patch("time.sleep")
    with Fake().serving() as server:
        checked = bare.json("verify", "--url", server.url, "max_tokens")
    assert checked.keys() >= keys("ok server results not_offered stopped")
    assert checked["server"].keys() >= keys(
        "url model vllm logprobs_mode margin traffic_watched requests"
    )
    assert checked["results"][0].keys() >= keys(
        "option verdict reason request expected got beside patches"
    )


def test_the_json_keys_of_a_report_are_kept(bare, mocker, tmp_path):
    mocker.patch("ascend_patches.cli.bug_report._run", return_value=("passed", ""))
    report = bare.json("report", "--output", str(tmp_path / "report.md"))
    assert report.keys() >= keys("ok file parts")
    assert report["parts"][0].keys() >= keys("part seconds result")
