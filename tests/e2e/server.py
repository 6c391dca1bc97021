"""`vllm serve` on the loopback address, and what its operator can see of it."""

import json
import socket
import subprocess
import sysconfig
import time
from pathlib import Path

import ascend_patches_testbed as testbed

from tests.e2e import processes

HOST = "127.0.0.1"


class ExitedError(Exception):
    """The server ended before it was ready."""


def script(name):
    """A console script of this environment, whether or not it is on the PATH."""
    return str(Path(sysconfig.get_path("scripts"), name))


def free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def serve_command(model, port):
    command = [script("vllm"), "serve", str(model), "--host", HOST, "--port", str(port)]
    for name, value in testbed.engine_arguments().items():
        command.append("--" + name.replace("_", "-"))
        if value is not True:
            command.append(json.dumps(value) if isinstance(value, dict) else str(value))
    return command


def wait_until_started(process, log):
    deadline = time.monotonic() + processes.TIMEOUT_S
    while "Application startup complete" not in log.read_text():
        if process.poll() is not None:
            raise ExitedError(processes.tail(log))
        assert time.monotonic() < deadline, processes.tail(log)
        time.sleep(0.2)


def live_workers(env):
    """What `ascend-patches status --live` lists, as pid -> patch id -> record."""
    command = [script("ascend-patches"), "status", "--live", "--json"]
    output = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True, timeout=60).stdout
    return {
        worker["pid"]: {patch["id"]: patch for patch in worker["patches"]}
        for worker in json.loads(output)["workers"]
    }


def settled(read, wanted, seconds=20):
    """The first reading that is `wanted`, or else the last: workers publish with a delay."""
    deadline = time.monotonic() + seconds
    while not wanted(reading := read()) and time.monotonic() < deadline:
        time.sleep(0.5)
    return reading
