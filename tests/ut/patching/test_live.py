"""`ascend-patches status --live`, with real worker processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

import pytest

# Runs each line of its input, so that a test can tell it what to do next.
WORKER = """
import os, sys, types
from ascend_patches.patching import live
from ascend_patches.patching import process
live._INTERVAL_SECONDS = 0.01
process.register()
from vllm import scores
for line in sys.stdin:
    exec(line)
    print(os.getpid(), flush=True)
"""
JOIN_AS_RANK = (
    "sys.modules['torch.distributed'] = "
    "types.SimpleNamespace(is_initialized=lambda: True, get_rank=lambda: {})"
)


@pytest.fixture
def start_worker(world):
    world.set(VLLM_VERSION="0.26.0")
    world.write("torch_npu", "import types; npu = types.SimpleNamespace(is_initialized=bool)")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with ExitStack() as workers:

        def start(line):
            command = [sys.executable, "-c", WORKER]
            worker = subprocess.Popen(command, env=world.child_env(), text=True, **pipes)
            tell(workers.enter_context(worker), line)
            return worker

        yield start


def tell(worker, line):
    print(line, file=worker.stdin, flush=True)
    return int(worker.stdout.readline())


def shown(world):
    return {
        worker["pid"]: (
            worker["rank"],
            worker["patches"][-1]["state"],
            worker["patches"][-1]["calls"],
        )
        for worker in world.json("status", "--live")["workers"]
    }


def comes_to_show(world, expected):
    """Workers report from a thread, so give them time."""
    for _ in range(1000):
        if shown(world) == expected:
            break
        time.sleep(0.02)
    assert shown(world) == expected


def test_workers_are_shown_by_rank_with_their_calls_and_a_front_end_is_not(world, start_worker):
    start_worker("sys.modules['vllm.v1.engine.core'] = types; scores.scale(1)")
    second, first = (start_worker(JOIN_AS_RANK.format(rank)) for rank in (1, 0))
    comes_to_show(world, {first.pid: (0, "applied", 0), second.pid: (1, "applied", 0)})
    tell(second, "scores.scale(1); scores.scale(2)")
    comes_to_show(world, {first.pid: (0, "applied", 0), second.pid: (1, "applied", 2)})
    assert world.json("status", "--live")["workers"][0]["parent"] == os.getpid()
    assert list(shown(world)) == [first.pid, second.pid]
    code, out, _ = world.cli("status", "--live")
    assert code == 0
    assert out.startswith(f"worker {first.pid}, rank 0, of server process {os.getpid()}\n")


def test_a_front_end_is_shown_but_does_not_pass_the_probe_alone(world, start_worker):
    front_end = start_worker("sys.modules['vllm.v1.engine.core'] = types; scores.scale(1)")
    tell(front_end, "while not live.reports()[0]: pass")
    code, out, _ = world.cli("status", "--live")
    assert (code, out.startswith("No patched worker")) == (1, True)
    assert f"process {front_end.pid}, an API server or an engine" in out


@pytest.mark.parametrize("killed", [True, False])
def test_a_worker_that_has_ended_is_gone_with_its_files(world, start_worker, killed):
    worker = start_worker("scores.scale(1)")
    comes_to_show(world, {worker.pid: (None, "applied", 1)})
    if killed:
        worker.kill()
    worker.communicate()
    code, out, _ = world.cli("status", "--live")
    assert code == 1
    assert out.startswith("No patched worker")
    assert not list(world.folder.glob("ascend_patches-*/*"))


def test_a_forked_worker_is_shown_with_its_own_calls(world, start_worker):
    parent = start_worker("scores.scale(1); scores.scale(1)")
    child = tell(parent, "os.fork() and (os.wait(), os._exit(0))")
    tell(parent, "scores.scale(1)")  # the child now reads the input
    comes_to_show(world, {parent.pid: (None, "applied", 2), child: (None, "applied", 1)})


def test_a_helper_that_a_rank_forks_is_not_shown(world, start_worker):
    """Such as vllm-ascend's expert load balancer, which inherits the process group."""
    parent = start_worker(JOIN_AS_RANK.format(0))
    tell(parent, "os.fork() and (os.wait(), os._exit(0))")
    tell(parent, "import time; time.sleep(0.5)")
    comes_to_show(world, {parent.pid: (0, "applied", 0)})


def test_a_worker_opens_no_socket(world, start_worker):
    worker = start_worker("scores.scale(1)")
    comes_to_show(world, {worker.pid: (None, "applied", 1)})
    opened = [os.readlink(fd) for fd in Path(f"/proc/{worker.pid}/fd").iterdir()]
    assert any(name.endswith(".lock") for name in opened)
    assert not any(name.startswith("socket:") for name in opened)


def test_a_worker_reappears_after_the_folder_is_cleaned(world, start_worker):
    worker = start_worker("scores.scale(1)")
    comes_to_show(world, {worker.pid: (None, "applied", 1)})
    (folder,) = world.folder.glob("ascend_patches-*")
    shutil.rmtree(folder.rename(world.folder / "swept"))
    comes_to_show(world, {worker.pid: (None, "applied", 1)})


def test_a_patch_that_has_fallen_back_fails_the_probe_and_the_report_says_why(world, start_worker):
    worker = start_worker("scores.scale(1)")
    comes_to_show(world, {worker.pid: (None, "applied", 1)})
    assert world.cli("status", "--live")[0] == 0
    tell(worker, "live.runtime.note_fallback('mine', 'it is wrong'); scores.scale(1)")
    comes_to_show(world, {worker.pid: (None, "applied", 2)})
    code, out, _ = world.cli("status", "--live", "--json")
    (report,) = json.loads(out)["workers"]
    assert (code, report["patches"][-1]["fallback"]) == (1, "it is wrong")
    assert report["versions"]["ascend_patches"] == sys.modules["ascend_patches"].__version__
    assert (
        abs(datetime.strptime(report["time"], "%Y-%m-%dT%H:%M:%S%z").timestamp() - time.time()) < 60
    )


def test_a_frozen_worker_fails_the_probe_with_its_reports_age(world, start_worker, mocker):
    worker = start_worker("scores.scale(1)")
    comes_to_show(world, {worker.pid: (None, "applied", 1)})
    worker.send_signal(signal.SIGSTOP)
    mocker.patch("time.time", return_value=time.time() + 60)
    code, out, _ = world.cli("status", "--live", "--json")
    worker.send_signal(signal.SIGCONT)
    age, (problem,) = json.loads(out)["workers"][0]["age_seconds"], json.loads(out)["problems"]
    assert (code, age >= 60) == (1, True)
    assert problem.startswith(f"process {worker.pid}: its report is {age} seconds old")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("live.report_of = lambda manager: {}", "its report cannot be read"),
        ("live.runtime.count('mismatched', live.audit.RANKS)", "drew different tokens"),
    ],
)
def test_a_healthy_worker_does_not_cover_for_another(world, start_worker, change, said):
    well, other = (start_worker(JOIN_AS_RANK.format(rank)) for rank in (0, 1))
    comes_to_show(world, {well.pid: (0, "applied", 0), other.pid: (1, "applied", 0)})
    tell(other, change)
    tell(other, "while not live.reports()[1]: pass")
    code, out, _ = world.cli("status", "--live")
    assert (code, said in out.splitlines()[0]) == (1, True)


def test_a_rank_that_hangs_in_a_step_fails_the_probe_through_its_engine(world, start_worker):
    worker = start_worker(JOIN_AS_RANK.format(0))
    comes_to_show(world, {worker.pid: (0, "applied", 0)})
    engine = start_worker("wait = live.awaiting_ranks(); wait.__enter__(); live._asked_at -= 60")
    tell(engine, "while not live.reports()[1]: pass")
    code, out, _ = world.cli("status", "--live")
    assert code == 1
    assert out.startswith(f"process {engine.pid}: its ranks have not answered for ")
    tell(engine, "wait.__exit__(None, None, None)")
    tell(engine, "while live.reports()[1]: pass")
    assert world.cli("status", "--live")[0] == 0


def test_another_users_server_neither_passes_nor_fails_the_probe_unless_asked(
    world, start_worker, mocker
):
    worker = start_worker("scores.scale(1)")
    comes_to_show(world, {worker.pid: (None, "applied", 1)})
    mocker.patch("os.getuid", return_value=os.getuid() + 1)
    code, out, _ = world.cli("status", "--live")
    assert (code, "--all-users" in out, str(worker.pid) in out) == (1, True, False)
    code, out, _ = world.cli("status", "--live", "--all-users")
    assert (code, out.startswith(f"worker {worker.pid}")) == (0, True)


@pytest.mark.parametrize("part", ["live.files.write_json", "live.report_of"])
@pytest.mark.parametrize("fault", ["open('/')", "1 / 0"])
def test_reporting_resumes_after_a_failure(world, start_worker, part, fault):
    worker = start_worker("scores.scale(1)")
    comes_to_show(world, {worker.pid: (None, "applied", 1)})
    tell(worker, f"kept, {part} = {part}, lambda *_: {fault}")
    tell(worker, "scores.scale(1)")
    assert "cannot show this worker" in worker.stderr.readline()
    tell(worker, f"{part} = kept")
    comes_to_show(world, {worker.pid: (None, "applied", 2)})


def test_other_programs_files_are_left_alone(world):
    ours, like_ours = f"ascend_patches-{os.getuid()}", "7-0123abcd"
    elsewhere = world.folder / "elsewhere"
    names = [
        "ascend_patches-main/uv",
        f"ascend_patches-main/{like_ours}",
        f"{ours}/uv",
        f"elsewhere/{like_ours}",
    ]
    kept = [world.folder / f"{name}{suffix}" for name in names for suffix in (".lock", ".json")]
    for path in kept:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    links = {
        "ascend_patches-link": elsewhere,
        f"{ours}/{like_ours}.lock": elsewhere / f"{like_ours}.lock",
    }
    for name, destination in links.items():
        (world.folder / name).symlink_to(destination)
    assert world.json("status", "--live") == {"workers": [], "others": [], "problems": []}
    (world.folder / ours).rename(world.folder / "moved")
    (world.folder / ours).symlink_to(elsewhere)
    assert world.json("status", "--live") == {"workers": [], "others": [], "problems": []}
    (world.folder / ours).unlink()
    (world.folder / "moved").rename(world.folder / ours)
    assert all(path.exists() for path in (*kept, *map(world.folder.joinpath, links)))


def test_a_patch_that_has_failed_in_a_worker_exits_with_1(world, start_worker):
    worker = start_worker("scores.scale(1); scores.scale = abs")
    comes_to_show(world, {worker.pid: (None, "failed", 1)})
    assert world.cli("status", "--live")[0] == 1


def test_a_worker_that_cannot_report_says_so_and_serves_on(world, start_worker):
    world.set(ASCEND_PATCHES_LIVE_DIR=world.registry)
    worker = start_worker("scores.scale(1)")
    assert "Set ASCEND_PATCHES_LIVE_DIR" in worker.stderr.readline()
    assert tell(worker, "assert scores.scale(5) == 15") == worker.pid
