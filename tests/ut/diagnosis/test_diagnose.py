"""`ascend-patches diagnose`, from a log to the patch that cures it."""

import bz2
import gzip
import itertools
import json
import logging
import random
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import yaml
from packaging.version import Version

from ascend_patches.cli.main import main
from ascend_patches.core.facts import Facts
from ascend_patches.core.profiles import PROFILES
from ascend_patches.core.registry import loader
from ascend_patches.diagnosis.patterns import Patterns
from ascend_patches.diagnosis.reading import BLOCK
from ascend_patches.diagnosis.scan import Scan
from ascend_patches.patching.notices import Notices, PatchStatus

HERE = Path(__file__).parent
RECORDED = yaml.safe_load((HERE / "recorded.yaml").read_bytes())
# The unpatched testbed with two ranks, colours on, and a request with a penalty. Cut down.
SERVER = (HERE / "two_ranks_310p.log").read_text("utf-8")
# The same with one rank: bad requests, two that fail, and min_tokens with a stray stop id.
ONE_RANK = (HERE / "one_rank_310p.log").read_text("utf-8")
GRID = "RuntimeError: grid should be less than 65536!\n"
NO_TRITON = "bishengir-compile: Cannot find option named 'Ascend310P3'!\n"
QUIET = "INFO 01-02 03:04:05 [loggers.py:1] Engine 000: Avg prompt throughput: 1.0 tokens/s\n"


def start(version):
    return f"INFO 01-02 03:04:05 [core.py:1] Initializing a V1 LLM engine (v{version}) with\n"


def traceback(*places, error=GRID):
    frames = (f'  File "/x/{file}", line 1, in {name}\n    call()\n' for file, name in places)
    return f"Traceback (most recent call last):\n{''.join(frames)}{error}"


PENALTIES = traceback(("vllm/v1/worker/gpu/sample/penalties.py", "apply_penalties"))


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ascend_patches.patching.detect.installed_version", lambda package: "")
    monkeypatch.delenv("VLLM_VERSION", raising=False)

    def run(log, *options, name="server.log"):
        (tmp_path / name).write_bytes(log.encode() if isinstance(log, str) else log)
        code = main(["diagnose", str(tmp_path / name), *options])
        return code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def diagnose(run):
    def diagnose(log, *options, **where):
        code, text = run(log, "--json", *options, **where)
        report = json.loads(text)
        assert code == bool(report["errors"])
        return report

    return diagnose


def cures(report):
    return [error["cured_by"] for error in report["errors"]]


def verdicts(report):
    (error,) = report["errors"]
    return {patch["id"]: patch["verdict"] for patch in error["patches"]}


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["origin"])
def test_a_real_error_gets_its_cures_and_no_others(diagnose, case):
    (found,) = cures(diagnose(case["log"], *case["machine"].split()))
    assert sorted(found) == sorted(case["cured_by"])


def test_every_patch_for_a_crash_is_found_from_a_real_error():
    found = {patch_id for case in RECORDED for patch_id in case["cured_by"]}
    crashes = {patch.id for patch in loader.load() if patch.effect == "crash"}
    assert crashes - found == set(), "add the unpatched release's error to recorded.yaml"


def each_line(form):
    return lambda log: "".join(form(line) + "\n" for line in log.splitlines())


def records(log):
    return [{"time": 1.5, "stream": "stderr", "log": line} for line in log.split("\n")]


FORMS = {
    "as written": str,
    "CRLF and a BOM": lambda log: "\ufeff" + log.replace("\n", "\r\n"),
    "no last newline": str.rstrip,
    "bytes that are not UTF-8": lambda log: "错误\n".encode("gbk") + log.encode(),
    "cut by logrotate": lambda log: "\0" * 200_000 + log,
    "kubectl": each_line("[pod/llm-0/vllm] 2026-01-02T03:04:05.123456789Z {}".format),
    "containerd": each_line("2026-01-02T03:04:05.123456789+08:00 stdout F {}".format),
    "Compose": each_line("vllm-1  | {}".format),
    "syslog": each_line(lambda line: "Jan  2 03:04:05 n1 vllm[7]: " + line.replace("\x1b", "#033")),
    "Docker's JSON": each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stderr"})),
    "one JSON record": lambda log: json.dumps({"message": log}),
    "a JSON array": lambda log: json.dumps((QUIET * 3000 + log).splitlines()),
    "a JSON array of records": lambda log: json.dumps(records(QUIET * 3000 + log + QUIET * 3000)),
    "a JSON array, indented": lambda log: json.dumps(records(log), indent=2),
    "a JSON export": lambda log: json.dumps({"events": records(log), "next": None}, indent=1),
    "one long JSON record": lambda log: json.dumps({"message": QUIET * 3000 + log}),
    "JSON lines, then plain": lambda log: '{"msg": "a"}\n' * 9000 + log,
    "after a command's words": lambda log: '["vllm", "serve"]\n' + log,
    "carriage returns alone": lambda log: log.replace("\n", "\r"),
    "copied from a web page": lambda log: log.replace(" ", "\xa0"),
    "quoted in Markdown": each_line("> {}".format),
    "among other lines": lambda log: QUIET * 3000 + log + QUIET * 3000,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_servers_log_as_people_keep_it(diagnose, form):
    report = diagnose(FORMS[form](SERVER))
    (error,) = report["errors"]
    assert error["machine"] == {"vllm": "0.23.0", "vllm_ascend": "0.23", "chip": "310P"}
    assert (error["cured_by"], error["count"]) == (["v1_penalties"], 8)
    assert error["message"].startswith("AssertionError: Device properties not initialized")


def test_a_gz_file_and_standard_input(diagnose):
    assert cures(diagnose(gzip.compress(SERVER.encode()), name="a.gz")) == [["v1_penalties"]]
    assert cures(diagnose(bz2.compress(SERVER.encode()), name="a.bz2")) == [["v1_penalties"]]
    line = [sys.executable, "-m", "ascend_patches", "diagnose", "-"]
    done = subprocess.run(line, input=SERVER.encode(), capture_output=True)
    assert done.returncode == 1
    assert b"v1_penalties cures it." in done.stdout


@pytest.mark.parametrize("prefix", ["(Worker_TP{} pid=7) ", "[rank{}]: ", "[pod/p{}/c] (W pid=1) "])
def test_interleaved_workers_do_not_lend_each_other_their_frames(diagnose, prefix):
    logs = [
        traceback(("vllm/v1/sample/sampler.py", "apply_penalties"), error="KeyError: 'a'\n"),
        traceback(("vllm/models/qwen.py", "forward"), error=f"MLIRCompilationError:\n{NO_TRITON}"),
        traceback(("vllm/v1/sample/rejection_sampler.py", "forward"), error=f"Error: {NO_TRITON}"),
    ]
    for seed in range(5):
        lines = [iter(log.splitlines(keepends=True)) for log in logs]
        turns = [rank for rank, log in enumerate(logs) for _ in log.splitlines()]
        random.Random(seed).shuffle(turns)
        mixed = "".join(prefix.format(rank) + next(lines[rank]) for rank in turns)
        assert sorted(cures(diagnose(start("0.23.0") + mixed))) == [[], [], ["v1_no_triton"]]


def test_an_error_is_found_wherever_a_block_ends(diagnose):
    for shift in range(0, len(PENALTIES), 17):
        report = diagnose(start("0.26.0") + "x" * (BLOCK - 75 - shift) + "\n" + PENALTIES + QUIET)
        assert (cures(report), report["errors"][0]["line"]) == (
            [["v2_penalties", "launch_grid"]],
            3,
        )
    for shift in range(0, 40, 7):
        assert cures(diagnose("x" * (2 * BLOCK - shift) + GRID[13:], "--vllm=0.26.0")) == [
            ["launch_grid"]
        ]


def test_the_answer_depends_on_the_release_before_each_error(diagnose):
    error = traceback(("logits.py", "f"), error="CompilationError: at 1:1:\n libdevice.isnan(x)\n")
    report = diagnose(start("0.18.0") + error + start("0.26.0") + error)
    assert cures(report) == [["v2_libdevice"], []]
    assert "has fixed the NaN count itself" in report["errors"][1]["patches"][0]["reason"]
    assert "0.18.0 and 0.26.0" in report["notes"][0]


@pytest.mark.parametrize(
    ("text", "machine"),
    [
        ("vLLM API server version 0.13.0+empty", {"vllm": "0.13.0", "vllm_ascend": "0.13"}),
        (" \x1b[1m█ ▀▄▀ █\x1b[0m  version \x1b[1m0.35.0\x1b[0m", {"vllm": "0.35.0"}),
        (
            "vLLM Version                 : 0.19.1rc1.dev328+g18013df6a",
            {"vllm": "0.19.1rc1.dev328"},
        ),
        ("vLLM Ascend Version: 0.26.0rc1", {"vllm_ascend": "0.26.0rc1", "vllm": "0.26.0rc1"}),
        (
            "vllm        0.26.0\nvllm_ascend 0.25.1rc1",
            {"vllm": "0.26.0", "vllm_ascend": "0.25.1rc1"},
        ),
        ("image: quay.io/ascend/vllm-ascend:v0.23.0-a3", {"vllm_ascend": "0.23.0", "chip": "a3"}),
        ("| 0     910B3     | OK ", {"chip": "910B3"}),
        ("SOC_VERSION=ASCEND310P3", {"chip": "310P3"}),
        ("--target=Ascend910_9382", {"chip": "910_9382"}),
        ("/usr/local/Ascend/cann-9.0.1/lib64", {"cann": "9.0.1"}),
    ],
)
def test_each_way_that_a_log_names_its_machine(diagnose, text, machine):
    found = {fact: known["value"] for fact, known in diagnose(text)["machine"].items()}
    assert machine.items() <= found.items()


def test_options_outrank_the_log_and_the_log_outranks_this_machine(diagnose, monkeypatch):
    installed = {"vllm": "0.18.0+empty", "vllm_ascend": "0.18.0rc1"}
    monkeypatch.setattr("ascend_patches.patching.detect.installed_version", installed.get)

    def plugin(*args):
        return tuple(diagnose(*args)["machine"]["vllm_ascend"].values())

    assert plugin(GRID) == plugin(start("0.18.1")) == ("0.18.0", "this machine")
    assert plugin(start("0.26.0")) == ("0.26", "assumed")
    assert plugin("vllm-ascend==0.23.0", "--vllm-ascend=0.26.0rc1") == ("0.26.0", "option")


def test_what_the_log_leaves_open_is_said(diagnose, run):
    assert verdicts(diagnose(GRID)) == {"launch_grid": "may cure"}
    assert "add --device" in run(start("0.26.0") + GRID)[1]
    assert verdicts(diagnose(start("0.23.0") + NO_TRITON))["v1_no_triton"] == "may cure"
    assert verdicts(diagnose(start("0.26.0") + GRID, "--device=310p")) == {
        "launch_grid": "does not apply"
    }


def test_a_patch_that_was_applied_is_not_offered_until_a_start_without_it(diagnose, caplog):
    logger = logging.getLogger("vllm.ascend_patches")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        records = [PatchStatus("launch_grid", "applied", "", 0, "triton")]
        Notices(strict=False).announce(records, Facts(Version("0.26.0"), PROFILES["910b"]))
    logger.removeHandler(caplog.handler)
    applied = start("0.26.0") + caplog.messages[0] + "\n"
    assert verdicts(diagnose(applied + GRID)) == {"launch_grid": "already applied"}
    assert verdicts(diagnose(applied + start("0.26.0") + GRID)) == {"launch_grid": "cures"}
    switched = "ascend_patches: launch_grid is turned off by `ascend-patches disable`.\n"
    assert verdicts(diagnose(applied + switched + GRID)) == {"launch_grid": "cures"}


def applied_line(*ids):
    listed = ", ".join(f"{name} (torch)" for name in ids)
    return f"ascend_patches: applied {listed} to vLLM 0.26.0 on 910b.\n"


def test_our_own_line_names_the_release(diagnose):
    assert diagnose(applied_line("mrope"))["machine"]["vllm"] == {
        "value": "0.26.0",
        "source": "log",
    }


@pytest.mark.parametrize("first", [True, False])
def test_one_processs_patches_do_not_hide_anothers(diagnose, first):
    banner = "vLLM API server version 0.26.0\n"
    lines = [applied_line("launch_grid"), start("0.26.0"), applied_line("request_checks")]
    log = banner + "".join(lines if first else reversed(lines))
    assert verdicts(diagnose(log + GRID)) == {"launch_grid": "already applied"}
    for restart in (banner, start("0.26.0")):
        assert verdicts(diagnose(log + restart + GRID)) == {"launch_grid": "cures"}


def test_requests_that_failed_are_listed_and_those_that_were_refused_are_not(diagnose):
    report = diagnose(ONE_RANK[: ONE_RANK.index("Dumping input data")].rpartition("\n")[0])
    traced, untraced = report["errors"]
    assert (traced["message"], traced["count"]) == ("AssertionError", 1)
    assert (untraced["message"], untraced["count"]) == ("status 500 for POST /v1/completions", 1)
    assert untraced["evidence"].startswith("Unexpected: grammar rejected tokens")
    assert "that the server refused: 4." in report["notes"][0]


def test_a_log_of_refused_requests_alone_is_healthy(diagnose):
    assert diagnose(ONE_RANK[: ONE_RANK.index("500 Internal")].rpartition("\n")[0])["ok"]


def test_failed_requests_are_found_with_no_access_log_and_counted_together(diagnose):
    failed = "".join(
        f"ERROR 01-02 03:04:05 [serving.py:1] Request cmpl-{name} failed with an internal error "
        "during generation\n"
        for name in ("b01a", "f7c")
    )
    assert [error["count"] for error in diagnose(failed + QUIET + GRID)["errors"]] == [2, 1]


def test_a_value_error_is_an_error_at_the_start_or_with_status_500(diagnose):
    failed = 'INFO:     127.0.0.1:1 - "POST /v1/completions HTTP/1.1" 500 Internal Server Error\n'
    for before, function in (("", "create_engine_config"), (failed, "run_asgi")):
        report = diagnose(before + traceback(("a.py", function), error="ValueError: no\n"))
        assert [error["message"] for error in report["errors"]] == ["ValueError: no"]


def test_the_crash_that_async_scheduling_hides_gets_its_patch(diagnose, run):
    crash = diagnose(ONE_RANK)["errors"][-1]
    assert crash["message"] == "IndexError: index out of range in self"
    assert [(p["id"], p["verdict"]) for p in crash["patches"]] == [
        ("min_tokens", "may cure"),
        ("draft_placeholders", "does not apply"),
    ]
    assert "--no-async-scheduling" in run(ONE_RANK)[1]


def test_an_echo_of_a_known_cause_suggests_no_other_patch(diagnose):
    text = "index 99999 is out of bounds for dimension 1 with size 1000"
    cause = traceback(("logits_processor/builtin.py", "apply"), error=f"IndexError: {text}\n")
    echo = traceback(("a.py", "f"), error=f"RuntimeError: Worker failed with error '{text}'\n")
    assert verdicts(diagnose(start("0.23.0") + cause + echo)) == {"min_tokens": "cures"}


@pytest.mark.parametrize("bars", [3, 20_000])
@pytest.mark.parametrize("form", ["as written", "CRLF and a BOM", "a JSON array, indented"])
def test_a_lines_number_is_the_one_that_grep_gives(diagnose, form, bars):
    log = FORMS[form](start("0.26.0") + "\rLoading: 50%" * bars + "\n" + PENALTIES)
    (error,) = diagnose(log)["errors"]
    assert error["line"] == log[: log.index("Traceback")].count("\n") + 1


def test_a_json_array_loses_nothing_wherever_a_block_ends(diagnose):
    for shift in range(0, 330, 7):
        log = json.dumps(records("x" * (2 * BLOCK - 60 - shift) + "\n" + PENALTIES))
        assert cures(diagnose(log, "--vllm=0.26.0")) == [["v2_penalties", "launch_grid"]]


def test_a_server_that_was_told_to_stop_has_not_crashed(diagnose):
    stop = "INFO 01-02 03:04:05 [core.py:1] EngineCore: trigger received signal=SIGTERM\n"
    dead = traceback(("core_client.py", "get_output_async"), error="EngineDeadError: see above\n")
    dead = f"ERROR 01-02 03:04:05 [async_llm.py:1] AsyncLLM output_handler failed.\n{dead}"
    assert diagnose(start("0.23.0") + QUIET * 3000 + stop + QUIET * 3000 + dead)["ok"]
    assert not diagnose(start("0.23.0") + dead + stop)["ok"]
    assert not diagnose(stop + start("0.23.0") + dead)["ok"]


def test_a_healthy_log_has_no_error_whatever_users_wrote(run):
    lines = [
        f"INFO 01-02 03:04:05 [logger.py:1] Received request c-1: 'vllm==0.13.0 {GRID[:-1]}'",
        f"Received request c-2: prompt: '{GRID[:-1]}'",
        "WARNING 01-02 03:04:05 [jit.py:1] JIT compilation during inference: _topk_topp_kernel",
        "WARNING 01-02 03:04:05 [ops.py:1] Failed to import with ImportError: no vllm._C",
        'INFO:     127.0.0.1:1 - "POST /v1/completions HTTP/1.1" 400 Bad Request',
        "ERROR 01-02 03:04:05 [config.py:29] Failed to import Triton kernels. Error: no triton",
        traceback(("a.py", "f"), error="KeyboardInterrupt"),
    ]
    code, text = run(start("0.26.0") + "\n".join(lines))
    assert (code, "0.13" in text) == (0, False)
    assert "No error found in 11 lines" in text


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (traceback(("a.py", "f"), error="ValueError: \x1b]0;x\x07 no\n"), "No patch cures this."),
        (traceback(("a.py", "f"), error="queue.Empty\n") + PENALTIES, "line 1: queue.Empty"),
        ("Fatal Python error: Segmentation fault\n", "No patch cures this."),
        ("ERROR 01-02 03:04:05 [a.py:1] The disk is full\n", "The disk is full"),
        (traceback(("a.py", "f"), error=""), "ends with no error's name"),
        ("vllm.v1.engine.exceptions.EngineDeadError: see above\n", "Give the log from before it"),
    ],
)
def test_an_error_that_no_patch_cures_is_still_shown(run, log, words):
    code, text = run(log)
    assert (code, words in text, "\x1b" in text) == (1, True, False)


def test_memory_does_not_grow_with_the_log_and_a_flood_hides_no_cure(monkeypatch):
    monkeypatch.setattr("ascend_patches.diagnosis.scan._MAX_WRITERS", 50)

    def flood(count):
        names = map("".join, itertools.product("abcdefghij", repeat=5))
        for number, name in zip(range(count), names, strict=False):
            yield f"(W pid={number}) KeyError: {name}\n"
        yield GRID

    def peak(count):
        scan = Scan(Patterns(loader.load()))
        tracemalloc.start()
        try:
            errors = scan.read(flood(count))
            assert (errors[-1].patches, scan.left_out) == (("launch_grid",), count - 100)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2000) < 1.5 * peak(500)


@pytest.mark.parametrize(
    ("log", "options", "words"),
    [
        ("", [], "is empty"),
        (SERVER.encode("utf-16"), [], "iconv"),
        (gzip.compress(b"a"), [], "zcat"),
        (json.dumps(["a" * (5 << 20)]), [], "the limit of 4 MiB"),
        (GRID, ["--device=910z"], "not a device profile"),
        (GRID, ["--vllm=latest"], "not a version"),
    ],
    ids=["empty", "UTF-16", "compressed", "long JSON text", "device", "version"],
)
def test_bad_input_is_named(run, log, options, words):
    code, text = run(log, *options)
    assert (code, words in text) == (2, True)


def test_a_file_that_cannot_be_read_is_named(run, tmp_path, capsys):
    assert run(gzip.compress(SERVER.encode())[:-30], name="cut.gz")[0] == 2
    for name in (tmp_path, tmp_path / "absent"):
        assert main(["diagnose", str(name)]) == 2
        assert f"cannot read {name}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words", [[GRID], GRID.split(), ["_topk_topp_kernel"], ["KeyError"], ["a.log"]]
)
def test_explain_points_to_diagnose_when_given_an_errors_text(words, capsys):
    assert main(["explain", *words]) == 2
    assert "ascend-patches diagnose" in capsys.readouterr().err


def test_explain_still_corrects_a_mistyped_id(capsys):
    assert main(["explain", "launch-grid"]) == 2
    assert "Did you mean launch_grid?" in capsys.readouterr().err
