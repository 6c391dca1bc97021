"""Which patches apply, by release, chip and toolchain."""

import sys

import pytest

from tests.support.world import patch, target

TESTED = {"vllm": ">=0.13,<0.36", "vllm_ascend": ">=0.13,<0.36"}


@pytest.mark.parametrize(
    ("version", "span", "state"),
    [
        ("0.23.0+empty", "==0.23.0", "pending"),
        ("0.23.0.post1", "<=0.23.0", "pending"),
        ("0.26.0rc1", ">=0.26", "pending"),
        ("0.26.0rc1", "<0.26", "skipped"),
        ("0.26.0rc1", "==0.26.0rc1", "pending"),
        ("0.26.1.dev5+g1a2b3c", ">=0.26.1,<0.27", "pending"),
        ("0.26.1.dev5+g1a2b3c", "==0.26.*", "pending"),
        ("0.30.0", "<0.4", "skipped"),
    ],
)
def test_a_build_gates_as_the_release_that_it_is_named_after(world, version, span, state):
    world.install("vllm", version)
    world.declare(patch(vllm=span))
    assert world.status().state == state
    assert world.logged() == []


def test_a_loaded_source_trees_version_beats_stale_metadata(world):
    world.write("vllm.__init__", "__version__ = '0.18.0'")
    world.declare(patch(vllm="<0.20"))
    assert world.scores().scale(5) == 15


@pytest.mark.parametrize("own", ["0.26.0", "dev"])
def test_vllm_version_overrides_the_builds_own(world, own):
    world.install("vllm", own)
    world.set(VLLM_VERSION="v0.18.0")
    world.declare(patch(vllm="<0.20"))
    assert world.scores().scale(5) == 15


@pytest.mark.parametrize("version", ["dev", "0.1.dev9+g1a2b3c"])
def test_a_build_like_no_release_runs_unpatched_and_is_told_of_our_override(world, version):
    world.install("vllm", version)
    world.declare(tested=TESTED)
    world.start()
    assert world.scores().scale(5) == 10
    (warning,) = world.logged()
    assert "ASCEND_PATCHES_VLLM " in warning
    assert "ASCEND_PATCHES_VLLM " in world.status().reason


def test_an_untested_release_is_one_warning_for_all_patches(world):
    world.install("vllm", "0.40.0")
    world.declare(patch(), patch(target("halve"), id="other"), tested=TESTED)
    world.start()
    assert world.scores().scale(5) == 10
    (warning,) = world.logged()
    assert "mine, other skipped: vLLM 0.40.0 is outside the tested range >=0.13,<0.36" in warning
    assert "ASCEND_PATCH_<ID>=force" in warning
    assert "ASCEND_PATCH_MINE=force" in world.status().reason


def test_an_untested_release_stops_a_strict_start(world):
    world.install("vllm", "0.40.0")
    world.declare(tested=TESTED)
    world.set(ASCEND_PATCHES_STRICT="1")
    with pytest.raises(RuntimeError, match="outside the tested range"):
        world.start()


def test_an_untested_vllm_ascend_holds_back_only_the_patches_that_touch_it(world):
    world.install("vllm_ascend", "0.40.0rc1")
    theirs = patch(target(module="vllm_ascend.scores"), id="theirs")
    world.declare(patch(), theirs, tested=TESTED)
    assert world.status().state == "pending"
    assert "vllm-ascend 0.40.0 is outside" in world.status("theirs").reason


def test_each_release_gets_its_own_target(world):
    world.declare(patch(target("gone", vllm="<0.26"), target(vllm=">=0.26")))
    assert world.scores().scale(5) == 15


def test_a_target_in_vllm_ascend_is_left_out_without_it(world):
    world.declare(patch(target(), target(module="vllm_ascend.scores")))
    assert world.scores().scale(5) == 15


def test_a_release_with_no_target_is_a_quiet_skip(world):
    world.declare(patch(target(vllm="<0.20")))
    assert world.status().state == "skipped"
    assert world.status().reason.startswith("no such target")
    assert world.logged() == []


@pytest.mark.parametrize(
    ("device", "keys", "reason"),
    [
        ("310p", {"needs": ["triton"]}, "needs a working Triton, which this machine (310p) lacks"),
        ("cuda", {"needs": ["ascend"]}, "needs an Ascend chip"),
        ("910B", {"needs": ["vllm_ascend"]}, "needs the vllm-ascend plugin"),
        ("950", {"without": ["triton"]}, "not needed"),
    ],
)
def test_a_skip_names_the_capability(world, device, keys, reason):
    world.set(ASCEND_PATCHES_DEVICE=device)
    world.declare(patch(**keys))
    assert world.status().state == "skipped"
    assert reason in world.status().reason


@pytest.mark.parametrize("extras", ["cann", "ascend"])
def test_canns_libdevice_is_found_under_either_name(world, extras):
    world.write(f"triton.language.extra.{extras}.libdevice")
    world.declare(patch(needs=["cann_libdevice"]))
    assert world.status().state == "pending"


@pytest.mark.parametrize(
    ("cann", "reason"),
    [
        ("8.5.0", "will apply"),
        ("8.5.0.alpha001", "will apply"),
        ("8.10.0", "will apply"),
        ("8.3.RC1", "needs CANN >=8.5.0, and this is CANN 8.3"),
        ("", "CANN of an unknown version"),
    ],
)
def test_the_cann_gate_reads_canns_own_spellings(world, cann, reason):
    world.plug_in_npu(cann=cann)
    world.declare(patch(cann=">=8.5.0"))
    assert reason in world.status().reason


def test_a_profile_without_a_chip_passes_the_cann_gate(world):
    world.declare(patch(cann=">=8.5.0"))
    assert world.status().state == "pending"


@pytest.mark.parametrize(
    ("chip", "profile"),
    [
        ("Ascend910B3", "910b"),
        ("Ascend910B2C", "910b"),
        ("Ascend910_9391", "910c"),
        ("Ascend910_9589", "950"),
        ("Ascend950PR_9599", "950"),
        ("Ascend960", "960"),
        ("Ascend310P3", "310p"),
    ],
)
def test_the_chip_is_recognised_without_initialising_it(world, chip, profile):
    npu = world.plug_in_npu(chip)
    machine = world.json("status")["machine"]
    assert (machine["chip"], machine["profile"], machine["cann"]) == (chip, profile, "8.5.0")
    assert not npu.initialised
    assert world.logged() == []


@pytest.mark.parametrize(
    ("family", "profile"), [("A2", "910b"), ("_310P", "310p"), ("A5", "950"), ("A6", "960")]
)
def test_the_runtime_is_asked_nothing_until_the_worker_has_chosen_its_device(
    world, family, profile
):
    npu = world.plug_in_npu()
    world.install("vllm_ascend", "0.26.0rc1")
    world.write("vllm_ascend._build_info", f"__device_type__ = {family!r}")
    world.declare(patch(device=[profile]))
    world.load_plugin()
    assert (world.scores().scale(5), world.status().state, npu.asked) == (15, "applied", False)


def test_with_no_build_record_the_patches_wait_for_the_workers_choice(world):
    npu = world.plug_in_npu()
    world.load_plugin()
    assert (world.scores().scale(5), npu.asked) == (10, False)
    npu.set_device(0)
    assert world.scores().scale(5) == 15


def test_a_patch_is_not_offered_for_forcing_past_its_own_range(world):
    world.install("vllm", "0.40.0")
    world.declare(patch(vllm="<0.20"), tested=TESTED)
    assert world.status().reason == "is for vLLM <0.20, not 0.40.0"


@pytest.mark.parametrize(
    ("keys", "state", "reason"),
    [
        ({"skip": ["fixed_here"]}, "skipped", "it is fixed"),
        ({"skip": ["on_a_310p", {"vllm": "<0.20", "reason": "old"}]}, "pending", "will apply"),
        ({"when": ["fixed_here"]}, "pending", "will apply"),
        ({"when": ["fixed_here"], "vllm": "<0.26"}, "skipped", "is for vLLM >=0.25,<0.26"),
        ({"when": ["on_a_310p"]}, "skipped", "is for the 310p, not for this machine (910b)"),
    ],
)
def test_a_named_condition_gates_as_if_it_were_written_out(world, keys, state, reason):
    fixed = {"vllm": ">=0.25", "device": ["910b", "950"], "reason": "it is fixed"}
    world.declare(
        patch(**keys), conditions={"fixed_here": fixed, "on_a_310p": {"device": ["310p"]}}
    )
    assert (world.status().state, world.status().reason[: len(reason)]) == (state, reason)


def test_a_310p_never_imports_triton(world):
    world.plug_in_npu("Ascend310P3")
    world.declare(patch(operation="scale"))
    world.scores()
    assert world.status().backend == "torch"
    assert "triton" not in sys.modules


def test_a_chosen_profile_beats_the_detected_one(world):
    world.plug_in_npu()
    world.set(ASCEND_PATCHES_DEVICE="310p")
    assert world.json("status")["machine"]["profile"] == "310p"


@pytest.mark.parametrize(("build_info", "profile"), [(True, "910c"), (False, "unknown")])
def test_a_driver_that_gives_no_name_falls_back_on_vllm_ascends_build(world, build_info, profile):
    world.plug_in_npu(" ")
    world.install("vllm_ascend", "0.26.0rc1")
    if build_info:
        world.write("vllm_ascend._build_info", "__device_type__ = 'A3'")
    assert world.json("status")["machine"]["profile"] == profile


def test_an_unknown_chip_gets_torch_and_one_line_even_in_strict_mode(world):
    world.plug_in_npu("Ascend990Z")
    world.set(ASCEND_PATCHES_STRICT="1")
    world.declare(patch(operation="scale"))
    world.start()
    assert (world.scores().scale(5), world.status().backend) == (15, "torch")
    (warning,) = world.logged()
    assert "'Ascend990Z' is unknown" in warning


def test_with_no_npu_nothing_is_patched_and_nobody_is_alarmed(world):
    world.plug_in_npu(count=0)
    world.set(ASCEND_PATCHES_STRICT="1")
    world.start()
    assert world.scores().scale(5) == 10
    assert "ASCEND_PATCHES_DEVICE" in world.status().reason
    assert world.logged() == []


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "torch_npu is not"),
        ("raise ImportError('libhccl.so: cannot open\\nshared object')", "libhccl.so: cannot open"),
    ],
)
def test_a_missing_or_broken_torch_npu_is_one_warning(world, source, cause):
    world.set(ASCEND_PATCHES_DEVICE="")
    world.install("vllm_ascend", "0.26.0rc1")
    if source:
        world.install("torch_npu", "2.10.0")
        world.write("torch_npu.__init__", source)
    world.start()
    assert world.scores().scale(5) == 10
    (warning,) = world.logged()
    assert cause in warning
    assert "the torch-npu release that matches your torch" in warning
    assert "\n" not in warning
    assert cause in world.status().reason


@pytest.mark.parametrize("installed", [True, False])
def test_a_missing_or_broken_triton_is_one_warning_and_torch_serves(world, installed):
    world.plug_in_npu()
    world.write("triton.__init__", "raise OSError('libtriton.so')")
    if not installed:
        sys.modules["triton"] = None
    world.declare(patch(operation="scale"), patch(target("halve"), id="other", needs=["triton"]))
    world.start()
    assert (world.scores().scale(5), world.status().backend) == (15, "torch")
    assert world.status("other").state == "skipped"
    (warning,) = world.logged()
    assert "Triton does not import" in warning
    assert "Install the triton-ascend" in warning


def test_a_broken_triton_stops_a_strict_start(world):
    world.write("triton.__init__", "raise OSError('libtriton.so')")
    world.set(ASCEND_PATCHES_STRICT="1")
    with pytest.raises(RuntimeError, match=r"Triton does not import \(OSError: libtriton"):
        world.start()
