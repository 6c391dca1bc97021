"""`vllm serve` as an operator starts it: no script of theirs imports ascend_patches."""

from types import SimpleNamespace

import openai
import psutil
import pytest

from tests.e2e import busy_workload, processes, server

pytestmark = pytest.mark.vllm(">=0.26")

PATCHES = ["v2_penalties", "v2_bad_words"]


def complete(port, model, request):
    with openai.OpenAI(
        base_url=f"http://{server.HOST}:{port}/v1",
        api_key="unused",
        http_client=openai.DefaultHttpxClient(trust_env=False),
    ) as client:
        answer = client.chat.completions.create(
            model=str(model),
            messages=[{"role": "user", "content": request["prompt"]}],
            temperature=0,
            extra_body={**request["sampling"], "ignore_eos": True, "return_token_ids": True},
        )
    return answer.choices[0].token_ids


@pytest.fixture(scope="module")
def served(tmp_path_factory, model):
    """One server's whole life: it starts, answers a request and is told to stop."""
    log, port = tmp_path_factory.mktemp("serve") / "serve.log", server.free_port()
    env = processes.environment("v2", "910b", ASCEND_PATCHES_LIVE_DIR=str(log.parent))
    with processes.started(server.serve_command(model, port), env, log) as process:
        server.wait_until_started(process, log)
        spawned = {child.pid for child in psutil.Process(process.pid).children(recursive=True)}

        def our_workers():
            return [patches for pid, patches in server.live_workers(env).items() if pid in spawned]

        def each_call_is_listed(workers):
            return any(all(w[patch]["calls"] >= len(tokens) for patch in PATCHES) for w in workers)

        tokens = complete(port, model, busy_workload.REQUESTS[0])
        running = server.settled(our_workers, each_call_is_listed)
        process.terminate()
        process.wait(processes.TIMEOUT_S)
        stopped = server.settled(our_workers, lambda workers: not workers)
    return SimpleNamespace(tokens=tokens, running=running, stopped=stopped, log=log.read_text())


def test_an_openai_client_gets_the_tokens_of_unpatched_vllm(served, unpatched):
    assert served.tokens == unpatched.tokens[0]


def test_the_worker_logs_one_line_that_names_its_patches(served):
    lines = [line for line in served.log.splitlines() if "] ascend_patches:" in line]
    (line,) = [line for line in lines if "EngineCore" in line]
    for patch in PATCHES:
        assert patch in line


@pytest.mark.parametrize("patch", PATCHES)
def test_live_status_shows_a_call_for_each_token_in_the_spawned_worker(served, patch):
    (worker,) = served.running
    assert (worker[patch]["state"], worker[patch]["backend"]) == ("applied", "triton")
    assert worker[patch]["calls"] >= len(served.tokens)


def test_a_stopped_worker_leaves_the_live_status(served):
    assert served.running
    assert served.stopped == []


def test_a_misspelt_toggle_stops_a_strict_start_and_suggests_the_name(model, tmp_path):
    log = tmp_path / "serve.log"
    env = processes.environment(
        "v2", "910b", ASCEND_PATCHES_STRICT="1", ASCEND_PATCH_V2_PENALTY="0"
    )
    with processes.started(server.serve_command(model, server.free_port()), env, log) as process:
        with pytest.raises(server.ExitedError):
            server.wait_until_started(process, log)
        assert process.returncode != 0
    last_line = log.read_text().splitlines()[-1]
    assert "ASCEND_PATCH_V2_PENALTY" in last_line
    assert "ASCEND_PATCH_V2_PENALTIES" in last_line
