"""Starts the programs under test with a known environment, and leaves none of them running."""

import contextlib
import importlib
import os
import signal
import subprocess

import wrapt


def clean_environment():
    """Ours, less any setting of vLLM or of the patches that the developer's shell holds."""
    # Without bytecode, each import of vLLM takes several times as long.
    dropped = ("ASCEND_PATCH", "VLLM_", "PYTHONDONTWRITEBYTECODE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    return {**kept, "OMP_NUM_THREADS": "1"}


@contextlib.contextmanager
def started(command, env, log):
    """Runs `command` beside `log`, which takes its output; ends its children too on the way out."""
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            env=env,
            cwd=log.parent,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def tail(log):
    return f"the end of {log}:\n{log.read_text()[-6000:]}"


def record_reached_targets():
    """For tests/reach, in a program that leaves the import of ascend_patches to vLLM."""
    wrapt.register_post_import_hook(
        lambda _: importlib.import_module("tests.support.reach").record(),
        "ascend_patches.patching.binding",
    )
