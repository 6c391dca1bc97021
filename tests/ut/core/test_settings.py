"""The environment variables, here and on remote workers."""

import importlib
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_patches.core.registry import loader
from ascend_patches.core.settings import parse
from tests.support.world import patch, target

PATCHES = loader.load()
ON, OFF = ["1", "true", "yes", "on", "y", "t"], ["0", "false", "no", "off", "n", "f"]
MISTAKES = [
    ("ASCEND_PATCH_MNIE", "0", "Did you mean ASCEND_PATCH_MINE?"),
    ("ascend_patch_mine", "0", "Did you mean ASCEND_PATCH_MINE?"),
    ("ASCEND_PATCHES_STRCT", "1", "Did you mean ASCEND_PATCHES_STRICT?"),
    ("ASCEND_PATCH_MINE", "forse", "Did you mean force?"),
    ("ASCEND_PATCH_MINE", "enable", "Use one of: 0, 1,"),
    ("ASCEND_PATCHES_STRICT", "ture", "Did you mean true?"),
    ("ASCEND_PATCHES_DEVICE", "310", "Did you mean 310p?"),
    ("ASCEND_PATCHES_REGISTRY", "~no-such-user/site.yaml", "cannot read the registry"),
    ("ASCEND_PATCHES_MINE", "0", "Did you mean ASCEND_PATCH_MINE?"),
    ("ASCEND_PATCH_V2_PENALTY", "0", "Did you mean ASCEND_PATCH_V2_PENALTIES?"),
    ("ASCEND_PATCH_V3_PENALTIES", "0", "_PENALTIES?"),
    ("ASCEND_PATCH_V1_MIN_TOKENS", "0", "Did you mean ASCEND_PATCH_MIN_TOKENS?"),
    ("ASCEND_PATCH_LANUCH_GRID", "0", "Did you mean ASCEND_PATCH_LAUNCH_GRID?"),
    ("ASCEND_PATCH_SELFCHECK", "0", "Did you mean ASCEND_PATCH_SELF_CHECK?"),
    ("ASCEND_PATCHS", "0", "Did you mean ASCEND_PATCHES?"),
    ("ASCEND_PATHCES", "0", "Did you mean ASCEND_PATCHES?"),
    ("ACSEND_PATCHES", "0", "Did you mean ASCEND_PATCHES?"),
    ("ASCENDPATCHES", "0", "Did you mean ASCEND_PATCHES?"),
    ("ASCEND_PACTH_MINE", "0", "Did you mean ASCEND_PATCH_MINE?"),
    ("ASCEND_PACHES_STRICT", "1", "Did you mean ASCEND_PATCHES_STRICT?"),
    ("ASCEND_PATCHES_STRICT", "None", "value. Use one of: 0, 1,"),
    ("ASCEND_PATCHES_DEVICE", "npu", "profile. Use one of: 910b,"),
    ("ASCEND_PATCHES_ONLY", "mine,mrop", "Did you mean mrope?"),
    ("ASCEND_PATCHES_AUDIT", "1%", "no share from 0 to 1"),
    ("ASCEND_PATCHES_AUDIT", "nan", "no share from 0 to 1"),
    ("ASCEND_PATCHES_AUDIT", "2", "no share from 0 to 1"),
    ("VLLM_VERSION", "main", "Name a release"),
]


@pytest.mark.parametrize("word", [*ON, *OFF, "force"])
@settings(derandomize=True, database=None, deadline=None, max_examples=8)
@given(data=st.data())
def test_a_toggle_is_read_in_any_case_and_with_stray_spaces(word, data):
    typed = "".join(data.draw(st.sampled_from([c, c.upper()])) for c in word)
    typed += data.draw(st.sampled_from(["", " ", "\r"]))
    parsed = parse({"ASCEND_PATCH_MROPE": typed}, PATCHES)
    assert parsed.switched_off == ({"mrope"} if word in OFF else set())
    assert parsed.forced == ({"mrope"} if word == "force" else set())
    if word != "force":
        parsed = parse({"ASCEND_PATCHES": typed, "ASCEND_PATCHES_STRICT": typed}, PATCHES)
        assert parsed.enabled == parsed.strict == (word in ON)


@pytest.mark.parametrize(
    ("typed", "share"),
    [("", 0.001), ("on", 0.001), ("0", 0), ("Off", 0), ("false", 0), ("1", 1), ("1e-2", 0.01)],
)
def test_the_audit_is_on_unless_it_is_turned_off(typed, share):
    assert parse({"ASCEND_PATCHES_AUDIT": typed}, PATCHES).audit_share == share


def test_other_peoples_variables_are_left_alone():
    ends = "PATH PATHS HOME_PATH CACHE_PATH OPP_PATH BATCH DEVICE_ID LAUNCH_BLOCKING"
    names = [f"ASCEND_{end}" for end in ends.split()]
    names += ["USE_ASCEND_PATCHES", "VLLM_ASCEND_PATCHES", "OLD_ASCEND_PATCHES_REGISTRY"]
    assert parse(dict.fromkeys(names, "0"), PATCHES) == parse({}, PATCHES)


def test_an_empty_variable_is_an_unset_one(world):
    world.set(ASCEND_PATCHES="", ASCEND_PATCH_MINE="", ASCEND_PATCHES_STRICT="", VLLM_VERSION="")
    assert world.scores().scale(5) == 15


def test_a_toggle_turns_off_its_own_patch_alone(world):
    world.declare(patch(), patch(target("halve"), id="other"))
    world.set(ASCEND_PATCH_MINE="Off")
    assert (world.scores().scale(5), world.scores().halve(5)) == (10, 15)
    assert world.status().state == "disabled"
    assert "ASCEND_PATCH_MINE" in world.status().reason


@pytest.mark.parametrize(
    ("entry", "state"),
    [
        (patch(vllm="<0.20"), "applied"),
        (patch(skip=[{"vllm": ">=0.20", "reason": "fixed"}]), "applied"),
        (patch(skip=[{"needs": ["triton"], "reason": "not for this chip"}]), "skipped"),
        (patch(needs=["cann_libdevice"]), "skipped"),
        (patch(cann=">=9"), "skipped"),
        (patch(target(params=["y"]), vllm="<0.20"), "failed"),
    ],
)
def test_force_overrides_the_version_gate_alone(world, entry, state):
    world.plug_in_npu()
    world.declare(entry)
    world.set(ASCEND_PATCH_MINE="force")
    world.start()
    assert world.scores().scale(5) == (15 if state == "applied" else 10)
    assert world.status().state == state


@pytest.mark.parametrize(
    ("name", "value", "cure"),
    [
        *MISTAKES,
        ("ASCEND_PATCHES", "flase", "Did you mean false?"),
        ("ASCEND_PATCHES", "None", "value. Use one of: 0, 1,"),
    ],
)
def test_a_bad_setting_patches_nothing_and_stops_the_start(world, name, value, cure):
    world.set(**{name: value})
    assert world.scores().scale(5) == 10
    with pytest.raises(RuntimeError, match=name):
        world.start()
    (error,) = world.logged()
    assert name in error
    assert cure in error


@pytest.mark.parametrize(("name", "value"), [mistake[:2] for mistake in MISTAKES])
def test_the_master_switch_wins_over_every_mistake(world, name, value):
    world.set(ASCEND_PATCHES="0", ASCEND_PATCHES_STRICT="1", VLLM_PLUGINS="ascend")
    world.set(**{name: value})
    world.start()
    assert world.scores().scale(5) == 10
    assert world.logged() == []
    assert {record["state"] for record in world.json("status")["patches"]} == {"disabled"}


@pytest.mark.parametrize("first", ["ascend_patches", "vllm.envs"])
@pytest.mark.parametrize("master", ["0", "1"])
def test_our_settings_join_the_variables_that_ray_copies(world, first, master):
    world.write("vllm.envs", "environment_variables = {'VLLM_PORT': int}")
    world.set(ASCEND_PATCHES=master, ASCEND_PATCH_MINE="force", ASCEND_HOME_PATH="/cann")
    importlib.import_module(first)
    world.scores()
    table = importlib.import_module("vllm.envs").environment_variables
    assert (table["ASCEND_PATCHES"](), table["ASCEND_PATCH_MINE"]()) == (master, "force")
    assert "VLLM_PORT" in table
    assert "ASCEND_HOME_PATH" not in table


def test_a_setting_that_ray_is_told_not_to_copy_is_named(world):
    world.write(
        "vllm.ray.ray_env",
        """
        RAY_NON_CARRY_OVER_ENV_VARS = {"ASCEND_PATCHES_DEVICE", "ASCEND_PATCH_MINE", "HOME"}
        RAY_NON_CARRY_OVER_ENV_VARS_FILE = "excluded.json"
        """,
    )
    world.scores()
    importlib.import_module("vllm.ray.ray_env")
    (warning,) = world.logged()
    assert "ASCEND_PATCHES_DEVICE will not reach Ray's workers, because excluded.json" in warning


@pytest.mark.parametrize(
    ("allowed", "cure"),
    [
        ("ascend", "VLLM_PLUGINS=ascend,ascend_patches."),
        ("", "VLLM_PLUGINS=ascend_patches."),
        ("ascend, ascend_patches", ",ascend_patches."),  # vLLM does not strip the names
    ],
)
def test_a_plugin_list_that_leaves_us_out_is_one_warning(world, allowed, cure):
    world.set(VLLM_PLUGINS=allowed)
    (shown,) = world.json("status")["warnings"]
    assert shown.endswith(cure)
    assert world.logged() == [f"ascend_patches: {shown}"]


def test_a_plugin_list_that_names_us_is_no_warning(world):
    world.set(VLLM_PLUGINS="ascend,ascend_patches")
    assert world.json("status")["warnings"] == []


@pytest.mark.parametrize(
    ("device", "accelerator", "interpreted"),
    [("910b", False, "1"), ("910b", True, None), ("", False, None)],
)
def test_triton_is_interpreted_only_for_a_profile_without_its_hardware(
    world, mocker, device, accelerator, interpreted
):
    mocker.patch("pathlib.Path.exists", return_value=accelerator)
    os.environ.pop("TRITON_INTERPRET", None)
    world.set(ASCEND_PATCHES_DEVICE=device)
    importlib.import_module("ascend_patches")
    assert os.environ.get("TRITON_INTERPRET") == interpreted


@pytest.mark.parametrize("service", ["ASCEND_PATCHES", "ASCEND_PATCHES_LIVE", "ASCEND_PATCH_MINE"])
def test_a_kubernetes_service_named_after_us_changes_nothing(world, service):
    world.write("vllm.envs", "environment_variables = {}")
    ends = "SERVICE_HOST SERVICE_PORT SERVICE_PORT_HTTP PORT PORT_80_TCP PORT_53_UDP_ADDR"
    names = {f"{service}_{end}" for end in ends.split()}
    world.set(ASCEND_PATCHES_STRICT="1", **dict.fromkeys(names, "tcp://127.0.0.1:80"))
    world.start()
    assert (world.scores().scale(5), world.logged()) == (15, [])
    # They differ from pod to pod, and would change the key of vLLM's compile cache.
    assert not names & importlib.import_module("vllm.envs").environment_variables.keys()


@pytest.mark.parametrize("name", ["ASCEND_PATCH_SITE_PENALTIES", "ASCEND_PATCHES_TEAM"])
def test_a_variable_that_is_like_none_of_ours_is_one_warning(world, name):
    world.set(ASCEND_PATCHES_STRICT="1", **{name: "0"})
    world.start()
    (warning,) = world.logged()
    assert (world.scores().scale(5), f"{name} is ignored" in warning) == (15, True)


@pytest.mark.parametrize("listed", ["mine", " MINE, mrope,", "mrope mine"])
def test_an_allow_list_leaves_every_other_patch_off_even_a_forced_one(world, listed):
    world.declare(patch(), patch(target("halve"), id="other"))
    world.set(ASCEND_PATCHES_ONLY=listed, ASCEND_PATCH_OTHER="force")
    assert (world.scores().scale(5), world.scores().halve(5)) == (15, 2.5)
    assert world.status("other").reason == "ASCEND_PATCHES_ONLY does not list it"
    assert world.status("mrope").state == "disabled", "its own toggle still counts"


def test_forcing_a_patch_past_a_known_fix_is_a_warning(world):
    world.declare(patch(skip=[{"vllm": ">=0.20", "reason": "this release has the fix itself"}]))
    world.set(ASCEND_PATCH_MINE="force")
    world.start()
    (warning,) = world.logged()
    assert "ASCEND_PATCH_MINE=force overrides" in warning
    assert "this release has the fix itself" in warning


@pytest.mark.parametrize("prefix", ["SITE", "MY", "ACME"])
def test_the_switch_of_a_removed_site_patch_may_resemble_one_of_ours(prefix):
    topics = {patch.id.removeprefix("v1_").removeprefix("v2_").upper() for patch in PATCHES}
    names = sorted(f"ASCEND_PATCH_{prefix}_{topic}" for topic in topics)
    assert list(parse(dict.fromkeys(names, "0"), PATCHES).unknown) == names
