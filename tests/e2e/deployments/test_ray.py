"""Two ranks on a real Ray cluster. The tests share one server, and the last two break it."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from ascend_patches_testbed import ray_cluster
from ascend_patches_testbed.tiny_model import text

from tests.e2e.deployments.launcher import mixes, write_model
from tests.e2e.deployments.serving import PATCH, assert_operable, assert_right, shows
from tests.e2e.operating import processes
from tests.e2e.operating.conftest import RUNNER, Server, eventually
from tests.e2e.operating.test_fleet import right_words

pytestmark = [pytest.mark.matrix, pytest.mark.vllm("==0.23.*")]
# Set for the server alone: the cluster has started without it.
SWITCHED_OFF = f"{RUNNER}_step"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its address, and its first process."""
    log = tmp_path_factory.mktemp("ray") / "ray.log"
    env = Server(log.parent).env
    del env["ASCEND_PATCHES_LIVE_DIR"]
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        command = [sys.executable, "-m", ray_cluster.__name__, folder, f"--model-runner={RUNNER}"]
        command.append(f"--preload={__package__}.faulty_worker")
        with processes.started(command, env, log) as process:
            address, first = Path(folder, "address"), psutil.Process(process.pid)
            try:
                eventually(lambda: address.exists() or process.poll(), 600)
                assert address.exists(), processes.tail(log)
                yield address.read_text(), first
            finally:
                # Ray gives each worker a process group of its own.
                for child in first.children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()


@pytest.fixture(scope="module")
def server(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    write_model(folder / "tiny")
    settings = {"RAY_ADDRESS": cluster[0], "ASCEND_PATCHES_AUDIT": "0.5"}
    settings |= {f"ASCEND_PATCH_{SWITCHED_OFF.upper()}": "0", "RAY_DEDUP_LOGS": "0"}
    server = Server(folder, **ray_cluster.ENVIRONMENT, **settings)
    server.arguments[server.arguments.index("tiny")] = str(folder / "tiny")
    server.arguments += ["--served-model-name=tiny", "--distributed-executor-backend=ray"]
    with server.running():
        yield server


def test_whole_answers_on_which_the_ranks_agree(server):
    assert_right(server, mixes(16))
    assert shows(server, 2, "token_checks_total")
    assert server.series("disagreements_total") == [0, 0]


def test_the_cluster_stays_on_loopback_and_has_no_dashboard(server, cluster):
    everyone = [*cluster[1].children(recursive=True), psutil.Process(server.process.pid)]
    everyone += everyone[-1].children(recursive=True)
    ends = [end for x in everyone for link in x.net_connections() for end in link[3:5] if end]
    assert {end.ip.removeprefix("::ffff:") for end in ends} == {"127.0.0.1"}
    assert not [x for x in everyone if "dashboard/dashboard.py" in " ".join(x.cmdline())]


def test_the_servers_settings_reach_the_workers(server, cluster):
    workers = server.command("status", "--live")[1]["workers"]
    assert {x["pid"] for x in workers} <= {x.pid for x in cluster[1].children(recursive=True)}
    assert [rank["state"] for rank in server.ranks(SWITCHED_OFF)] == ["disabled"] * 2


def test_a_trainers_actor_gets_its_jobs_settings_and_not_its_shells(server):
    """verl starts each engine in such an actor."""
    script = """if True:
        import ray

        class Rollouts:
            def switched_off(self):
                from ascend_patches.patching.process import manager

                return manager().settings.switched_off

        ray.init(runtime_env={"env_vars": {"ASCEND_PATCH_MROPE": "0"}})
        own = {"env_vars": {"NCCL_CUMEM_ENABLE": "0"}}
        actor = ray.remote(Rollouts).options(num_cpus=0, runtime_env=own).remote()
        print(*ray.get(actor.switched_off.remote()))
    """
    said = subprocess.check_output([sys.executable, "-c", script], env=server.env, timeout=600)
    assert b"mrope" in said.splitlines()


def test_each_rank_can_be_seen_and_switched(server):
    assert_operable(server, ranks=2)


def test_a_scrape_under_load_asks_no_rank(server):
    def questions():
        return (server.folder / "questions.0").stat().st_size

    start, before = time.monotonic(), questions()
    for _ in server.words(40):
        assert server.series("up") == server.series("up") == [1, 1]
    # The engine asks by its own clock, every five seconds.
    assert questions() - before <= (time.monotonic() - start) / 5 + 1


def test_a_kernel_that_goes_wrong_on_one_rank_leaves_both(server):
    (server.folder / "fault.1").touch()
    assert list(server.words(12)) == right_words(12)
    assert shows(server, 2, "backend", patch=PATCH, backend="torch")
    assert list(server.words(12)) == right_words(12)
    assert server.command("status", "--live")[0] == 1


def test_the_requests_that_need_a_fix_are_refused_once_a_rank_loses_it(server):
    chat = {"model": "tiny", "messages": [{"role": "user", "content": text(8)}]}
    chat |= {"bad_words": [text(9)], "max_tokens": 8, "ignore_eos": True, "temperature": 0}
    chat |= {"logit_bias": {"8": 100}}  # so that both ranks draw alike all the same
    assert server.http.post("/v1/chat/completions", json=chat).status_code == 200
    (server.folder / "words.1").touch()
    assert eventually(
        lambda: server.http.post("/v1/chat/completions", json=chat).status_code == 400, 120
    )
    assert list(server.words(4)) == right_words(4)
