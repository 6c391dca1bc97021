"""A build whose label is in doubt is known by its code. Here, on small made-up releases."""

import importlib
import logging
import sys

import pytest

from ascend_patches.core.facts import cann_release
from tests.support.world import BUILT_IN_IDS, patch, target

ON_0_23 = ("--vllm", "0.23.0", "--vllm-ascend", "0.23.0", "--device", "910b")


@pytest.fixture
def examined(world, mocker):
    """The packages whose code a start reads, given their labels."""

    def examined(vllm, vllm_ascend):
        world.install("vllm", vllm)
        world.install("vllm_ascend", vllm_ascend)
        read = mocker.patch("ascend_patches.drift.recognition.recognise_installed")
        read.side_effect = lambda build: build
        world.start()
        return [call.args[0].package for call in read.call_args_list]

    return examined


@pytest.mark.parametrize(
    ("vllm", "vllm_ascend"),
    [
        ("0.23.0+empty", "0.23.0"),
        ("0.26.0+cpu", "0.26.0rc1"),
        ("0.23.0", "0.23.0.post1"),
        ("0.20.0+cu129", "0.20.2rc1"),
    ],
)
def test_a_start_on_a_plain_tested_release_loads_nothing_of_drift(world, vllm, vllm_ascend):
    world.install("vllm", vllm)
    world.install("vllm_ascend", vllm_ascend)
    world.start()
    assert world.scores().scale(5) == 15
    assert [name for name in sys.modules if name.startswith("ascend_patches.drift")] == []


@pytest.mark.parametrize(
    ("vllm", "vllm_ascend", "packages"),
    [
        ("0.35.0+empty", "0.19.1rc2.dev3955+gcf0baa38d", "vllm_ascend"),
        ("0.23.0", "0.1.dev1", "vllm_ascend"),
        ("0.23.0", "0.0.0", "vllm_ascend"),
        ("0.23.0", "nightly", "vllm_ascend"),
        ("dev", "0.23.0", "vllm"),
        ("0.23.0+acme.2", "0.23.0", "vllm"),
        ("9.0.0", "0.35.0rc1", "vllm"),
        ("9.0.0", "9.0.0rc1", "vllm vllm_ascend"),
        ("0.26.0", "0.19.1", "vllm vllm_ascend"),
    ],
)
def test_only_the_code_behind_a_doubtful_label_is_read(examined, vllm, vllm_ascend, packages):
    assert examined(vllm, vllm_ascend) == packages.split()


def test_with_no_chip_no_code_is_read(world, examined):
    world.set(ASCEND_PATCHES_DEVICE="")
    assert examined("dev", "0.0.0") == []


def test_our_overrides_name_both_releases_and_the_labels_are_still_shown(world, examined):
    world.set(
        ASCEND_PATCHES_VLLM="0.23.0", ASCEND_PATCHES_VLLM_ASCEND="0.23.0rc1", VLLM_VERSION="0.18.0"
    )
    assert examined("dev", "0.0.0") == []
    machine = world.json("status")["machine"]
    names = ("vllm", "vllm_label", "vllm_ascend", "vllm_ascend_label")
    assert [machine[name] for name in names] == ["0.23.0", "dev", "0.23.0", "0.0.0"]
    said = "vllm-ascend 0.0.0 (taken for 0.23.0): ASCEND_PATCHES_VLLM_ASCEND says so."
    assert f"ascend_patches: {said}" in world.logged(logging.INFO)


def test_an_override_does_not_install_the_plugin(world):
    world.set(ASCEND_PATCHES_VLLM_ASCEND="0.26.0")
    assert world.json("status")["machine"]["vllm_ascend"] is None


def test_an_override_that_is_no_version_stops_the_start(world):
    world.set(ASCEND_PATCHES_VLLM="main")
    with pytest.raises(RuntimeError, match="ASCEND_PATCHES_VLLM is 'main', which is not a version"):
        world.start()


@pytest.mark.parametrize("key", ["uses", "watches"])
def test_a_patch_that_only_reads_vllm_ascend_is_judged_on_it_too(world, key):
    world.install("vllm_ascend", "0.40.0")
    world.declare(patch(**{key: ["vllm_ascend.utils:stream"]}), tested={"vllm_ascend": "<0.36"})
    assert "vllm-ascend 0.40.0 is outside the tested range" in world.status().reason


def test_on_a_release_that_has_changed_it_all_the_loss_is_one_warning_and_is_reported(
    world, mocker
):
    world.install("vllm", "9.0.0")
    world.write("vllm.v1.engine.core", "class EngineCoreProc: pass")
    world.set(ASCEND_PATCH_MINE="0", ASCEND_PATCH_V2_PENALTIES="1", ASCEND_PATCH_MROPE="1")
    # This vLLM lacks their modules.
    for service in ("SELF_CHECK", "TUNING", "METRICS", "RANK_AUDIT"):
        world.set(**{f"ASCEND_PATCH_{service}": "0"})
    publish = mocker.patch("ascend_patches.patching.live.publish")
    importlib.import_module("ascend_patches.patching.process").register()
    (warning,) = world.logged()
    ids, _, reason = warning.removeprefix("ascend_patches: ").partition(" skipped: ")
    assert set(ids.split(", ")) == {"v2_penalties", "mrope"}
    assert reason.startswith("code that the patch relies on has changed")
    assert publish.called
    assert world.status("mrope").fallback == world.status("mrope").reason
    code, out, _ = world.cli("status")
    assert (code, "has changed in vLLM 9.0.0" in out) == (1, True)


def test_status_exits_1_for_another_machine_past_the_tested_range(bare):
    code, out, _ = bare.cli("status", "--vllm=9.0.0", "--vllm-ascend=9.0.0", "--device=910b")
    assert (code, "vLLM 9.0.0 is outside the tested range" in out) == (1, True)
    assert len(bare.logged()) == 1


def test_status_for_another_machines_nightly_says_that_it_could_not_read_the_code(bare):
    nightly = "--vllm 0.35.0 --vllm-ascend 0.19.1rc2.dev3955 --device 910b"
    (warning,) = bare.json("status", *nightly.split())["warnings"]
    assert "goes by the label of vllm-ascend 0.19.1rc2.dev3955" in warning


@pytest.mark.parametrize("chip", ["960", "Ascend960", "Ascend960PR_9699", "A6"])
def test_the_a6_has_a_profile_and_gets_what_the_a5_does(bare, chip):
    def on(device):
        return bare.json("status", "--vllm", "0.35", "--vllm-ascend", "0.35", "--device", device)

    states = [{row["id"]: row["state"] for row in on(name)["patches"]} for name in (chip, "950")]
    assert on(chip)["machine"]["profile"] == "960"
    assert states[0] == states[1]
    assert (states[0]["v2_logprobs"], len(states[0])) == ("pending", len(BUILT_IN_IDS))


@pytest.mark.parametrize(
    ("typed", "cann"),
    [("9.1.T560", "9.1"), ("8.2.RC1.alpha002", "8.2"), ("8.5.0.alpha001", "8.5.0"), ("9", "9")],
)
def test_the_cann_option_reads_canns_own_spellings(bare, typed, cann):
    assert bare.json("status", *ON_0_23, "--cann", typed)["machine"]["cann"] == cann
    log = bare.folder / "server.log"
    log.write_text("started\n")
    assert f"CANN {cann} (option)" in bare.cli("diagnose", str(log), "--cann", typed)[1]


def test_text_with_no_number_is_no_cann_release():
    assert [cann_release(text) for text in ("", "latest", "RC1")] == [None] * 3


def test_a_fix_whose_target_a_site_replaces_is_named_in_status_and_in_the_log(bare):
    taken = "MinTokensLogitsProcessor.apply_with_spec_decode"
    bare.declare(patch(target(taken, module="vllm.v1.sample.logits_processor.builtin")))
    code, out, _ = bare.cli("status", *ON_0_23)
    (warning,) = bare.logged()
    said = f"mine ({bare.registry}) replaces vllm.v1.sample.logits_processor.builtin:{taken}"
    assert (code, said in out, f"min_tokens is skipped: {said}" in warning) == (1, True, True)
    assert "ASCEND_PATCH_MIN_TOKENS=0" in warning
