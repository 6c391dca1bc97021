"""`vllm serve` with vLLM's own Rust front end, which runs none of our Python."""

import json
import subprocess
import sys
from types import SimpleNamespace

import httpx
import pytest
from ascend_patches_testbed import tiny_model

from tests.e2e.odd_requests import ODD_REQUESTS
from tests.e2e.operating import processes
from tests.e2e.operating.conftest import eventually, reserved_address

pytestmark = pytest.mark.vllm("==0.23.*")
# vLLM's Python refuses these as the engine decodes them.
OUT_OF_RANGE = [{"top_p": 2}, {"temperature": -1}, {"min_p": 3}, {"presence_penalty": 9}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("rust"), reserved_address()
    tiny_model.write_model(folder / "tiny")
    command = [sys.executable, "-m", "ascend_patches_testbed.serve", str(folder / "tiny")]
    command += ["--chip=310p", "--served-model-name=tiny", f"--port={address.partition(':')[2]}"]
    env = processes.clean_environment() | {"VLLM_USE_RUST_FRONTEND": "1", "HF_HUB_OFFLINE": "1"}
    env |= dict.fromkeys(("ASCEND_PATCHES_LIVE_DIR", "XDG_CACHE_HOME"), str(folder))
    log = folder / "serve.log"

    def post(prompt=(8,), **options):
        body = {"model": "tiny", "prompt": prompt, "max_tokens": 4, "temperature": 0} | options
        return http.post("/v1/completions", content=json.dumps(body))

    def is_up():
        try:
            return process.poll() is not None or http.get("/health").is_success
        except httpx.TransportError:
            return False

    client = {"headers": {"Content-Type": "application/json"}, "trust_env": False, "timeout": 120}
    with (
        processes.started(command, env, log) as process,
        httpx.Client(base_url=f"http://{address}", **client) as http,
    ):
        eventually(is_up, 600)
        assert process.poll() is None, processes.tail(log)
        yield SimpleNamespace(post=post, log=log, env=env)


def assert_it_serves(server):
    reply = server.post()
    assert reply.is_success, processes.tail(server.log)
    assert reply.json()["choices"][0]["text"] == "".join(map(tiny_model.text, (9, 10, 11, 8)))


def test_no_request_kills_the_engine(server):
    for options in (
        *OUT_OF_RANGE,
        *({"prompt": r.prompt} | r.options for r in ODD_REQUESTS.values()),
    ):
        server.post(**options)
        assert_it_serves(server)


def test_the_log_gives_the_cause_and_a_client_cannot_claim_to_be_checked(server):
    claim = {"ascend_patches_checked": ""}
    assert not server.post(min_tokens=2, stop_token_ids=[54321], vllm_xargs=claim).is_success
    assert "stop_token_ids holds 54321, which is not a token" in server.log.read_text()
    assert_it_serves(server)


def test_status_says_what_is_lost(server):
    command = [sys.executable, "-m", "ascend_patches", "status", "--live"]
    shown = subprocess.run(command, env=server.env, capture_output=True, text=True, check=False)
    assert shown.returncode == 1
    assert "request_checks" in shown.stdout
    assert "Rust front end bypasses it, and serves no ascend_patches_* metrics" in shown.stdout
