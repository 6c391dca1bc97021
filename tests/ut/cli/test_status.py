"""`ascend-patches status` and `explain`."""

import json
import os
import re
import subprocess
import sys

import pytest
from packaging.version import Version

from ascend_patches.cli import status, status_live
from ascend_patches.cli.main import main
from ascend_patches.core.facts import Facts
from ascend_patches.core.profiles import PROFILES
from ascend_patches.core.registry import loader
from ascend_patches.patching.notices import PatchStatus
from tests.support.world import BUILT_IN_IDS, patch, target


def states_on(world, *argv):
    return {record["id"]: record for record in world.json("status", *argv)["patches"]}


def test_status_answers_for_another_machine_with_nothing_installed(bare):
    report = bare.json("status", "--vllm", "0.26.0rc1", "--device", "910B", "--cann", "8.5.RC1")
    assert report.keys() == {"patches", "machine", "warnings"}
    assert sorted(record["id"] for record in report["patches"]) == sorted(BUILT_IN_IDS)
    assert report["machine"] == {
        "vllm": "0.26.0",
        "vllm_label": None,
        "vllm_ascend": None,
        "vllm_ascend_label": None,
        "profile": "910b",
        "chip": None,
        "cann": "8.5",
    }


@pytest.mark.parametrize(
    ("machine", "name", "state", "reason"),
    [
        ("--vllm 0.23.0+empty --device 910b", "v2_penalties", "pending", "will apply"),
        ("--vllm 0.13.0 --device 910b", "v2_bad_words", "skipped", "no such target"),
        ("--vllm 0.35.0 --device 910b", "v1_penalties", "skipped", "no such target"),
        ("--vllm 9.0.0 --device 910b", "v2_penalties", "skipped", "outside the tested range"),
        ("--vllm 0.26.0 --device 310p", "v1_penalties", "pending", "will apply"),
        ("--vllm 0.26.0 --device 310p", "mrope", "skipped", "Triton"),
        ("--vllm 0.26.0 --device 910b --cann 8.3.RC1", "mrope", "skipped", "CANN"),
        ("--vllm 0.18.0 --device 910b", "v1_async_history", "skipped", "vllm-ascend"),
        ("--vllm 0.18.0 --device 910b --vllm-ascend 0.18.0", "v1_async_history", "pending", "will"),
    ],
)
def test_the_built_in_patches_gate_as_documented(bare, machine, name, state, reason):
    record = states_on(bare, *machine.split())[name]
    assert record["state"] == state
    assert reason in record["reason"]


def test_another_device_is_judged_with_this_machines_packages(bare):
    bare.install("vllm", "0.18.0")
    bare.install("vllm_ascend", "0.18.0")
    assert states_on(bare, "--device", "310p")["v1_async_history"]["state"] == "pending"


def test_status_with_nothing_installed_is_one_line_and_success(bare):
    code, out, _ = bare.cli("status")
    (line,) = out.splitlines()
    assert code == 0
    assert line.startswith(f"{len(BUILT_IN_IDS)} skipped, because no Ascend NPU was found")


@pytest.mark.parametrize("device", ["Ascend310P3", "310P3", "310p"])
def test_status_leads_with_what_this_machine_gains_and_folds_the_rest(bare, device):
    machine = ("status", "--vllm", "0.23.0", "--vllm-ascend", "0.23.0", "--device", device)
    lines = bare.cli(*machine)[1].splitlines()
    assert "profile 310p" in lines[0]
    assert "fixes a crash" in lines[3]
    assert any(
        re.match("v1_no_triton .* fixes a crash +speculative decoding runs", x) for x in lines
    )
    assert [line for line in lines if "v2_penalties" in line] == [lines[-1]]
    assert "forces the V1 runner" in bare.cli(*machine, "--all")[1]


def test_every_built_in_patch_says_what_it_gives(bare):
    assert all(record["effect"] and record["summary"] for record in states_on(bare).values())


def test_a_reader_that_stops_early_gets_no_traceback(bare):
    reader, writer = os.pipe()
    os.close(reader)
    for argv in (["status", "--json"], ["--help"]):
        command = [sys.executable, "-m", "ascend_patches", *argv]
        env = {**bare.child_env(), "PYTHONUNBUFFERED": ""}
        assert subprocess.run(command, env=env, stdout=writer, stderr=subprocess.PIPE).stderr == b""
    os.close(writer)


def test_accented_text_is_printed_in_an_ascii_locale(bare):
    bare.declare(patch(why="Le résultat est faux."))
    env = {**bare.child_env(), "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    env.pop("PYTHONIOENCODING", None)  # tox sets it
    command = [sys.executable, "-m", "ascend_patches", "explain", "mine"]
    assert b"Le r\\xe9sultat" in subprocess.check_output(command, env=env)


def test_status_loads_the_targets_and_keeps_their_chatter_out_of_its_json(world):
    world.write("vllm.__init__", "print('INFO platform detected')")
    code, out, err = world.cli("status", "--json")
    assert (code, json.loads(out)["patches"][-1]["state"]) == (0, "applied")
    assert "platform detected" in err


@pytest.mark.parametrize("strict", ["0", "1"])
def test_status_shows_a_failed_patch_and_exits_with_1(world, strict):
    world.set(ASCEND_PATCHES_STRICT=strict)
    world.declare(patch(target(params=["y"])))
    code, out, _ = world.cli("status")
    assert code == 1
    assert re.search(r"^mine +failed", out, re.MULTILINE)
    assert "mine: vllm.scores:scale takes (x)" in out


def test_status_says_when_a_targets_module_does_not_load(world):
    world.write("vllm.scores", "import no_such_library")
    assert "does not load (ModuleNotFoundError" in states_on(world)["mine"]["reason"]


@pytest.mark.parametrize(
    ("argv", "cure"),
    [
        ("status --vllm 0.26.0", "--device PROFILE"),
        ("status --device 910b", "--vllm VERSION"),
        ("status --vllm latest --device 910b", "such as 0.26.0"),
        ("status --vllm 0.26.0 --device 910b --cann new", "such as 8.5.0"),
        ("status --vllm 0.26.0 --device 301p", "Did you mean 310p?"),
        ("status --live --device 910b", "--live shows this host"),
        ("status --all-users", "Add --live"),
        ("explain v2_penalty", "Did you mean v2_penalties?"),
    ],
)
def test_bad_arguments_are_one_line_and_exit_with_2(bare, argv, cure):
    code, out, err = bare.cli(*argv.split())
    assert (code, out) == (2, "")
    (line,) = err.splitlines()
    assert cure in line


@pytest.mark.parametrize("setting", [{"ASCEND_PATCH_MNIE": "0"}, {"VLLM_VERSION": "main"}])
def test_a_bad_setting_is_said_once_and_exits_with_2(world, setting):
    world.set(**setting)
    command = [sys.executable, "-m", "ascend_patches", "status"]
    done = subprocess.run(command, env=world.child_env(), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert next(iter(setting)) in line


def test_explain_gives_the_symptom_the_toggle_and_this_releases_targets(bare):
    code, out, _ = bare.cli("explain", "V2_PENALTIES", "--vllm", "0.35.0", "--device", "910b")
    assert code == 0
    assert "grid should be less than 65536" in out
    assert "ASCEND_PATCH_V2_PENALTIES" in out
    assert "PenaltiesState.apply\n" in out
    assert "PenaltiesState.apply_penalties" not in out


def test_every_built_in_patch_says_where_it_comes_from_and_when_it_can_go(bare):
    for name in BUILT_IN_IDS:
        explained = bare.json("explain", name)
        assert explained["upstream"].startswith("https://"), name
        assert explained["remove_when"], name


def test_a_patch_that_this_release_never_calls_is_not_listed_as_a_gain(bare):
    machine = ("--vllm", "0.23.0", "--vllm-ascend", "0.23.0", "--device", "910b")
    lines = bare.cli("status", *machine)[1].splitlines()
    assert [line for line in lines if "v2_top_k_top_p" in line] == [lines[-1]]
    assert "forces the V1 runner" in states_on(bare, *machine)["v2_top_k_top_p"]["unused"]


@pytest.mark.parametrize("strict", ["0", "1"])
def test_status_says_that_another_machines_release_is_untested(bare, strict):
    bare.set(ASCEND_PATCHES_STRICT=strict)
    (warning,) = bare.json("status", "--vllm", "9.0.0", "--device", "910b")["warnings"]
    assert "vLLM 9.0.0 is outside the tested range" in warning


def test_a_disabled_patch_is_listed_only_if_it_is_for_this_machine(bare):
    bare.set(ASCEND_PATCHES_ONLY="v1_step")
    machine = ("--vllm", "0.23.0", "--vllm-ascend", "0.23.0", "--device", "910b")
    out = bare.cli("status", *machine)[1]
    assert re.search(r"^v1_penalties +disabled", out, re.MULTILINE)
    assert not re.search(r"^v1_seeded_310p ", out, re.MULTILINE)


def test_status_with_the_package_off_is_one_line(bare):
    bare.set(ASCEND_PATCHES="0")
    (line,) = bare.cli("status")[1].splitlines()
    assert line == f"{len(BUILT_IN_IDS)} disabled, because ASCEND_PATCHES turns every patch off."


@pytest.mark.parametrize("state", ["applied", "skipped"])
def test_a_patch_with_a_fallback_is_listed_and_exits_with_1(mocker, capsys, state):
    record = PatchStatus("v1_step", state, "it is untested", fallback="it is untested")
    mocker.patch.object(status.machine, "states", return_value=(Facts(None, None), [record]))
    assert main(["status"]) == 1
    assert "v1_step: it is untested" in capsys.readouterr().out


@pytest.fixture
def live(mocker, capsys):
    """The reports of an API server and its worker, on a release that forces the V1 runner."""

    def report(pid, rank, **states):
        reasons = {
            "applied": "in place",
            "pending": "will apply when it loads",
            "disabled": "ASCEND_PATCHES_ONLY does not list it",
        }
        patches = [
            vars(PatchStatus(name, state, reasons[state]))
            | status_live.live.relevance_of(registry[name], facts)
            for name, state in states.items()
        ]
        process = {"pid": pid, "parent": 1, "rank": rank, "is_worker": rank is not None}
        return {**process, "patches": patches}

    registry = {each.id: each for each in loader.load()}
    facts = Facts(Version("0.23.0"), PROFILES["910b"], Version("0.23.0"))
    reports = [
        report(7, None, v1_step="pending", request_checks="applied"),
        report(8, 0, v1_step="applied", v2_top_k_top_p="applied"),
        report(9, 1, v1_penalties="disabled", v1_seeded_310p="disabled"),
    ]
    mocker.patch.object(status_live.live, "reports", return_value=(reports, []))

    def live(*options):
        assert main(["status", "--live", *options]) == 0
        return capsys.readouterr().out

    return live


def test_live_does_not_show_an_api_server_as_a_worker_that_waits_for_its_patches(live):
    out = live()
    assert out.startswith("worker 8, rank 0")
    assert "process 7, an API server" in out
    assert ("request_checks" in out, "pending" in out) == (True, False)
    assert "pending" in live("--all")


def test_live_does_not_list_a_patch_that_this_release_never_calls(live):
    assert "never called here (--all says why): v2_top_k_top_p." in live()
    assert "forces the V1 runner" in live("--all")


def test_live_lists_what_an_allow_list_leaves_out_only_if_it_is_for_this_machine(live):
    assert re.findall(r"^(\w+) +disabled", live(), re.MULTILINE) == ["v1_penalties"]


def test_live_status_says_how_many_steps_were_left_to_vllm_and_why(mocker, capsys):
    record = PatchStatus("v1_step", "applied", "", 7, handed_back={"override": 2, "logprobs": 1})
    row = vars(record) | {"unused": "", "is_for_others": False}
    worker = {"pid": 8, "parent": 1, "rank": 0, "is_worker": True, "patches": [row]}
    mocker.patch.object(status_live.live, "reports", return_value=([worker], []))
    assert main(["status", "--live"]) == 0
    line = "v1_step served 7 steps, and left 3 to vLLM (override: 2, logprobs: 1)."
    assert line in capsys.readouterr().out
