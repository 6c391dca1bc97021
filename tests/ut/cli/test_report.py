"""`ascend-patches report`, with real processes for its parts."""

import json
import socket
from pathlib import Path

import pytest

from ascend_patches.cli.bug_report import _Part
from ascend_patches.cli.redact import redact

ENVIRON = {
    "OPENAI_API_KEY": "plum-orchard",
    "USER": "zhangwei",
    "MASTER_ADDR": "trainer-head",
    "TOKENIZERS_PARALLELISM": "false",
    "ASCEND_PATCH_MIN_TOKENS": "force",
}


@pytest.fixture
def parts(bare, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return lambda *own: monkeypatch.setattr("ascend_patches.cli.bug_report._parts", lambda: own)


def test_with_no_vllm_it_gives_the_versions_and_says_why_the_rest_cannot_run(
    bare, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ASCEND_PATCH_MROPE", "0")
    assert bare.cli("report")[0] == 1
    (file,) = tmp_path.glob("ascend-patches-report-*.md")
    _, versions, status, verify, bench = file.read_text().split("\n## ")
    assert "Result: passed" in versions
    assert all(word in versions for word in ("torch", "python", "ASCEND_PATCH_MROPE"))
    assert "v1_step" in status
    assert all("failed with status 2" in p and "no patch to run" in p for p in (verify, bench))


def test_a_part_that_fails_crashes_or_hangs_is_reported_and_the_rest_runs(bare, parts):
    hang = "import time\ndef stuck_kernel(): time.sleep(600)\nstuck_kernel()"
    parts(
        _Part("Raises", "raise RuntimeError('error code 507035')", 600),
        _Part("Crashes", "import os; os.kill(os.getpid(), 9)", 600),
        _Part("Hangs", hang, 2),
        _Part("Finds a fault", "print('1 failed'); sys.exit(1)", 600),
        _Part("Last", "print('```'); print('the last figure')", 600),
    )
    code, out, _ = bare.cli("report", "--output", "r.md", "--json")
    assert (code, [part["result"] for part in json.loads(out)["parts"]]) == (
        1,
        [
            "failed with status 1",
            "failed with status -9",
            "was stopped at its time limit",
            "needs attention",
            "passed",
        ],
    )
    text = Path("r.md").read_text()
    assert all(words in text for words in ("507035", "stuck_kernel", "\n    the last figure"))


def test_a_part_that_cannot_stop_itself_is_killed_with_what_it_started(bare, parts, monkeypatch):
    monkeypatch.setattr("ascend_patches.cli.bug_report._GRACE_SECONDS", 2)
    code = """if True:
        import fcntl, os, time
        faulthandler.cancel_dump_traceback_later()
        fcntl.flock(lock := open("lock", "w"), fcntl.LOCK_EX)
        os.fork()
        time.sleep(600)
    """
    take = "import fcntl; fcntl.flock(open('lock', 'w'), fcntl.LOCK_EX)"
    parts(_Part("Hangs", code, 1), _Part("Takes their lock", take, 60))
    results = [part["result"] for part in json.loads(bare.cli("report", "--json")[1])["parts"]]
    assert results == ["was stopped at its time limit", "passed"]


@pytest.mark.parametrize("name", ["notes.md", "link", "folder", "no/such.md", ""])
def test_it_writes_only_a_new_file_and_says_so_before_any_part_runs(bare, parts, tmp_path, name):
    parts(_Part("Leaves a trace", "open('ran', 'w')", 600))
    Path("notes.md").write_text("mine")
    Path("link").symlink_to("elsewhere")
    Path("folder").mkdir()
    before = set(tmp_path.iterdir())
    code, _, message = bare.cli("report", "--output", name)
    assert (code, set(tmp_path.iterdir()), Path("notes.md").read_text()) == (2, before, "mine")
    assert "Name a new file with --output" in message


def test_the_file_holds_nothing_that_was_planted(bare, parts, tmp_path, monkeypatch):
    home = tmp_path / "Li Na" / "acme-models"
    home.mkdir(parents=True)
    (home / "site_code.py").write_text("""if True:
        import os, sys
        def fail():
            print("cache in", os.environ["HOME"], os.environ["OPENAI_API_KEY"])
            print("npu-node-17 npu-node-17.rack4 10.20.30.40", file=sys.stderr)
            raise OSError(f"{os.environ['USER']} lost {os.environ['MASTER_ADDR']}: {sys.argv}")
    """)
    planted = {"HOME": str(home), "SYSTEM_PROMPT": "Summarise the merger", **ENVIRON}
    for name, value in planted.items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(home)
    monkeypatch.setattr(socket, "gethostname", lambda: "npu-node-17.rack4")
    fails = "import os, site_code; sys.argv = [os.environ['SYSTEM_PROMPT']]; site_code.fail()"
    parts(_Part("Fails", fails, 600))
    bare.cli("report", "--output", "r.md")
    text = Path("r.md").read_text()
    private = ("Li Na", "acme", "plum", "npu-node", "rack4", "10.20", "zhang", "trainer", "merger")
    assert [word for word in (*private, tmp_path.name) if word in text] == []
    assert 'File "<folder>/site_code.py", line 6, in fail' in text


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("sent xplum-orchardx", "sent x<key>x"),
        ("Authorization: Bearer abc.DEF-123456", "Authorization: <key>"),
        ("hf_aBcDeFgHiJkLmNoPqRsT, 9f86d081884c7d659a2feaa0c55ad015", "<key>, <key>"),
        ("Request(prompt='it is \\'secret\\'', n=1)", "Request(prompt=<hidden>, n=1)"),
        ('{"api_key": "a b"}', '{"api_key": <hidden>}'),
        ("torchinductor_ZhangWei on trainer-head_0", "torchinductor_<user> on <host>_0"),
        ("get http://bob:pw@proxy:3128/a failed", "get <url> failed"),
        ("ssh bob@worker3", "ssh <address>"),
        ("remote ip[192.168.0.7], at 10.0.0.1:29500.", "remote ip[<address>], at <address>."),
        ("fe80::1%eth0 [2001:db8::7]:80", "<address> [<address>]:80"),
        ("card 02:42:ac:11:00:02", "card <address>"),
        ("no route to w2.prod.acme.cn or worker3:29500", "no route to <host> or <host>"),
        ('File "/home/Li Na/run.py", line 3', 'File "<folder>/run.py", line 3'),
        ('"/home/bob/v/lib/python3.11/site-packages/vllm/v1/x.py"', '"vllm/v1/x.py"'),
        ("/data/vllm/bob/vllm/envs.py:12: oops", "vllm/envs.py:12: oops"),
        ("cc -I/home/bob/include ~/models ./acme /data/vllm/bob", "cc <path> <path> <path> <path>"),
        ("\x1b[31mzhang\x1b[0mwei\x07", "<user>"),
    ],
)
def test_each_kind_of_private_text_is_replaced(text, left):
    assert redact(text, ENVIRON) == left


@pytest.mark.parametrize(
    "text",
    [
        "vllm 0.26.0rc1+empty, torch_npu 2.7.1.post2, cann 8.5.RC1, chip Ascend910B3",
        "ERROR 12-29 17:07:24 [layers.py:104] vllm.v1.sample.sampler:Sampler.__init__ is false",
        "aten::add c10::Error aclnnMoeInitRoutingQuantV2GetWorkspaceSize npu:0 KeyError: 'k'",
        "ASCEND_PATCH_MIN_TOKENS  force",
        "v1_step:  40%| 2/5 [00:03<00:04, 1.5case/s] right (triton 1,204 us, torch 3,310 us)",
    ],
)
def test_what_a_maintainer_needs_stays(text):
    assert redact(text, ENVIRON) == text
