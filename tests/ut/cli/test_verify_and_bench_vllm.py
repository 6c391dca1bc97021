"""`verify` and `bench`, as an operator with no NPU would run them."""

import json

import pytest

from ascend_patches.cli.main import main
from ascend_patches.core import runtime
from ascend_patches.core.profiles import PROFILES
from tests.support import sabotage
from tests.support.samplers import HAS_V2_STATES
from tests.support.world import patch


@pytest.fixture
def command(capsys, rules):
    rules()

    def command(*arguments):
        capsys.readouterr()
        code = main(arguments)
        out, err = capsys.readouterr()
        return code, json.loads(out) if "--json" in arguments else out, err

    return command


@pytest.mark.parametrize("profile", ["910b", "310p"])
def test_verify_passes_and_holds_what_a_bug_report_needs(start, command, profile):
    import vllm

    start(profile)
    code, report, progress = command("verify", "--json")
    failures = [row for row in report["results"] if row["result"] not in ("pass", "skipped")]
    assert not failures, json.dumps(failures, indent=1)
    assert (code, report["ok"]) == (0, True)
    applied = {row["id"] for row in report["patches"] if row["state"] == "applied"}
    assert applied == {row["patch"] for row in report["results"] if row["result"] == "pass"}
    environment = report["environment"]
    assert {"chip", "cann", "torch_npu", "triton", "vllm_ascend"} <= environment.keys()
    assert (environment["vllm"], environment["profile"]) == (vllm.__version__, profile)
    assert "case/s" in progress
    assert report["results"][0].keys() >= {"patch", "case", "result", "backend", "detail"}


def test_verify_fails_on_a_wrong_kernel(start, command):
    start()
    with sabotage.sabotaged(sabotage.wrong, kernel="rotate", argument=8):
        code, table, _ = command("verify", "mrope")
    assert code == 1
    assert "mismatch" in table
    assert "0 passed, 1 failed" in table


def test_verify_fails_on_a_kernel_that_does_not_run(start, command, rules):
    start(strict=False)
    rules("310p")
    code, report, _ = command("verify", "mrope", "--json")
    (row,) = report["results"]
    assert (code, row["result"]) == (1, "error")
    assert "the kernel does not run" in row["detail"]


@pytest.mark.parametrize(("expected", "result"), [(2, "pass"), (3, "mismatch")])
def test_a_sites_patch_may_name_a_check(start, command, tmp_path, monkeypatch, expected, result):
    (tmp_path / f"site_{result}.py").write_text(f"""if True:
        def wrap(original, *args): return original(*args)
        def check(device):
            from vllm.utils.math_utils import cdiv
            assert cdiv(3, 2) == {expected}
    """)
    target = {
        "target": "vllm.utils.math_utils:cdiv",
        "params": ["..."],
        "wrap": f"site_{result}:wrap",
    }
    (tmp_path / "site.yaml").write_text(
        json.dumps({"patches": [patch(target, check=f"site_{result}:check")]})
    )
    monkeypatch.syspath_prepend(tmp_path)
    start(ASCEND_PATCHES_REGISTRY=str(tmp_path / "site.yaml"))
    assert [row["result"] for row in command("verify", "mine", "--json")[1]["results"]] == [result]


def test_verify_refuses_a_patch_that_is_switched_off(start, command):
    start(without=["mrope"])
    code, _, message = command("verify", "mrope")
    assert code == 2
    assert "ASCEND_PATCH_MROPE turns it off" in message


def test_bench_times_both_sides_and_a_later_start_uses_what_it_saved(start, command, tmp_path):
    start(XDG_CONFIG_HOME=str(tmp_path))
    code, report, _ = command("bench", "mrope", "--save", "--json")
    (row,) = report["results"]
    assert (code, row["patch"], row["detail"]) == (0, "mrope", "")
    assert row["speedup"] == pytest.approx(row["original_us"] / row["patched_us"], abs=0.01)
    assert {"environment", "workload", "saved"} <= {*report, *row, *report["crossover"]}
    measured = report["crossover"]["sparse_share"]
    assert measured != PROFILES["910b"].tiling.sparse_share

    start(XDG_CONFIG_HOME=str(tmp_path))
    assert runtime.profile.tiling.sparse_share == measured


@HAS_V2_STATES
def test_bench_reports_an_original_that_fails_on_this_chip(start, command, rules):
    def compiles(launch):
        if launch.kernel == "_bad_words_kernel":
            raise RuntimeError("PassManager::run failed")
        return True

    start("310p")
    rules(run=compiles)
    code, table, _ = command("bench", "v2_bad_words")
    assert code == 0
    assert "the original code fails (RuntimeError: PassManager::run failed)" in table


def test_bench_has_nothing_to_save_without_triton(start, command, tmp_path):
    start("310p")
    code, _, message = command("bench", "--save", str(tmp_path / "tuning.json"))
    assert (code, list(tmp_path.iterdir())) == (2, [])
    assert "nothing to save" in message
