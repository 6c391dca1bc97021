import atexit
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import httpx
import pytest
from ascend_patches_testbed import tiny_model

from tests.e2e.operating import processes

ROOT = Path(__file__).parents[3]
RUNNER = "v2" if version("vllm").startswith("0.35") else "v1"
FAULTY, _TESTBED = f"{__package__}.faulty_server", "ascend_patches_testbed.serve"


def reserved_address():
    """Linux gives a held port to no other program, but lets a server that names it listen."""
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return "{}:{}".format(*holder.getsockname())


def eventually(read, seconds=60):
    """The first reading that is true, or else the last."""
    deadline = time.monotonic() + seconds
    while not (reading := read()) and time.monotonic() < deadline:
        time.sleep(0.3)
    return reading


class Server:
    """`vllm serve` with the tiny model, on loopback. `settings` are environment variables."""

    def __init__(self, folder, chip="910b", ranks=2, program=_TESTBED, **settings):
        self.folder, self.address, self.log = folder, reserved_address(), folder / "serve.log"
        self.http = httpx.Client(base_url=f"http://{self.address}", trust_env=False, timeout=240)
        self.arguments = [sys.executable, "-m", program, "tiny", f"--chip={chip}"]
        self.arguments += [f"--tensor-parallel-size={ranks}", f"--model-runner={RUNNER}"]
        self.env = {
            **processes.clean_environment(),
            "PYTHONPATH": os.pathsep.join((str(ROOT), os.environ["PYTHONPATH"])),
            "VLLM_NO_USAGE_STATS": "1",
            "ASCEND_PATCHES_LIVE_DIR": str(folder),
            "XDG_CACHE_HOME": str(folder),
            **settings,
        }

    @contextlib.contextmanager
    def started(self):
        """It may be started again, with the cache that it left."""
        if not (self.folder / "tiny").exists():
            tiny_model.write_model(self.folder / "tiny")
        command = [*self.arguments, f"--port={self.address.partition(':')[2]}"]
        with processes.started(command, self.env, self.log) as self.process:
            yield self

    @contextlib.contextmanager
    def running(self):
        ready = "Application startup complete"
        with self.started():
            eventually(lambda: ready in self.log.read_text() or self.process.poll(), 600)
            assert ready in self.log.read_text(), processes.tail(self.log)
            yield self

    def series(self, name, path="/metrics"):
        """The values of `ascend_patches_<name>`, for all labels."""
        lines = self.http.get(path).text.splitlines()
        return [float(x.split()[-1]) for x in lines if x.startswith(f"ascend_patches_{name}{{")]

    def command(self, *arguments):
        command = [sys.executable, "-m", "ascend_patches", *arguments, "--json"]
        done = subprocess.run(command, env=self.env, stdout=subprocess.PIPE, timeout=120)
        return done.returncode, json.loads(done.stdout)

    def healthy_report(self):
        """`status --live`, which must pass."""
        code, report = self.command("status", "--live")
        rows = [row for each in report["workers"] + report["others"] for row in each["patches"]]
        lost = [row for row in rows if row["state"] == "failed" or row["fallback"]]
        assert (code, report["problems"], lost) == (0, [], []), lost
        return report

    def ranks(self, patch):
        workers = self.command("status", "--live")[1]["workers"]
        return [record for w in workers for record in w["patches"] if record["id"] == patch]

    def words(self, count):
        """Stream a greedy answer that the penalties steer."""
        request = {"model": "tiny", "prompt": tiny_model.text(8), "temperature": 0, "stream": True}
        request |= {"frequency_penalty": 0.3, "ignore_eos": True, "return_token_ids": True}
        with self.http.stream(
            "POST", "/v1/completions", json=request | {"max_tokens": count}
        ) as answer:
            for line in answer.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    yield from json.loads(line[6:])["choices"][0]["token_ids"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    with Server(folder, program=FAULTY, ASCEND_PATCHES_AUDIT="0.25").running() as running:
        yield running


@pytest.fixture(scope="module")
def prometheus(server):
    """Ask a real Prometheus that scrapes the server, and has our alert rules."""
    address, config = reserved_address(), server.folder / "prometheus.yaml"
    scrape = {"job_name": "vllm", "static_configs": [{"targets": [server.address]}]}
    periods = {"scrape_interval": "3s", "scrape_timeout": "3s", "evaluation_interval": "1s"}
    rules = [str(ROOT / "deploy" / "alerts.yaml")]
    config.write_text(
        json.dumps({"global": periods, "scrape_configs": [scrape], "rule_files": rules})
    )
    command = ["prometheus", f"--config.file={config}", f"--web.listen-address={address}"]
    command.append(f"--storage.tsdb.path={server.folder / 'series'}")
    env = {"PATH": os.environ["PATH"]}

    def query(expression):
        with contextlib.suppress(httpx.HTTPError):
            url = f"http://{address}/api/v1/query"
            answer = httpx.get(
                url, params={"query": expression}, trust_env=False
            ).raise_for_status()
            return [series["metric"] for series in answer.json()["data"]["result"]]
        return []

    with processes.started(command, env, server.folder / "prometheus.log"):
        yield lambda expression, count: eventually(
            lambda: len(found := query(expression)) == count and found
        )
