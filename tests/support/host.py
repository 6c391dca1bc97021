"""Run a function on a mocked Ascend host, in a process of its own, and get its result back.

    def sample():                            # module level; import vLLM inside
        ...
        return tokens.tolist()

    def test_something():
        assert on_host("310p", sample) == [...]
        with pytest.raises(LaunchError):     # what it raises is raised here
            on_host("910b", sample, env={"ASCEND_PATCHES": "0"})

The function finds a started worker with every patch off (see `on_patched_host`), and
with the chip's launch rules in force. Each call is a fork of one long-lived process a profile, so
only the first pays for the imports, and no call sees another's changes. With `started=False`
neither vLLM nor vllm-ascend is imported yet, and the function picks the order itself:

    def we_come_first():
        import ascend_patches
        ...
"""

import atexit
import contextlib
import functools
import gc
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from unittest import mock

from tests.support.seeding import seed_global_generators

_ROOT = Path(__file__).parents[2]


class HostError(RuntimeError):
    """The traceback from the other process, or the news that it died."""


def on_host(profile, function, /, *args, env=None, started=True, **kwargs):
    """Return `function(*args, **kwargs)`. `env` is added to the environment just before it."""
    connection, log = _server(profile, started)
    connection.send((env or {}, sys.path, pickle.dumps((function, args, kwargs))))
    try:
        result, error, trace = pickle.loads(connection.recv_bytes())
    except (EOFError, ConnectionError):
        raise HostError("the mocked host did not start; see its output") from None
    finally:
        print(log.read(), end="")
    if error is not None:
        raise error from HostError(trace)
    return result


@functools.cache
def _server(profile, started):
    ours, theirs = Pipe()
    # Settings of the test process must not decide what a scenario sees.
    env = {key: value for key, value in os.environ.items() if not key.startswith("ASCEND_PATCH")}
    env["OMP_NUM_THREADS"] = "1"  # a thread pool does not survive a fork
    command = [sys.executable, "-u", "-m", __name__, profile, str(int(started))]
    with tempfile.NamedTemporaryFile() as output, theirs:
        process = subprocess.Popen(
            [*command, str(theirs.fileno())],
            cwd=_ROOT,
            env=env,
            pass_fds=[theirs.fileno()],
            stdout=output,
            stderr=output,
        )
        log = open(output.name, errors="replace")  # noqa: SIM115
    for close in (log.close, process.wait, ours.close):
        atexit.register(close)
    return ours, log


def _serve(profile, started, connection):
    from ascend_patches_testbed import npu

    gc.disable()
    npu.install(profile)
    from ascend_patches_testbed.npu import generators

    generators.install()
    if started:
        _start_unpatched()
    gc.freeze()  # or each fork would walk through all of vLLM, and so copy its memory
    gc.enable()
    while True:
        try:
            request = connection.recv()
        except EOFError:
            os._exit(0)  # tearing torch and vLLM down takes seconds
        child = os.fork()
        if child == 0:
            connection.send_bytes(_call(profile, *request))
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status:
            connection.send((None, HostError(f"the process died with status {status}"), ""))


def _start_unpatched():
    with mock.patch.dict(os.environ, ASCEND_PATCHES="0"):
        from ascend_patches.harness import worker
        from tests.support import reach

    reach.record()
    worker.start()
    assert worker.is_ascend(), "vllm-ascend is not on the path"
    # Without this, as in a 310P's worker, a launch would fail before the chip could refuse it.
    importlib.import_module("vllm_ascend.ops.triton.triton_utils").init_device_properties_triton()
    # Here once, and not in every fork.
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("vllm_ascend.worker.model_runner_v1")


def _call(profile, env, path, call):
    from tests.support.ascend_rules import launch_rules

    os.environ.update(env)
    sys.path.extend(entry for entry in path if entry not in sys.path)
    try:
        function, args, kwargs = pickle.loads(call)
        seed_global_generators()
        with launch_rules(profile):
            return pickle.dumps((function(*args, **kwargs), None, ""))
    except BaseException as error:
        return pickle.dumps((None, _portable(error), traceback.format_exc()))


def _portable(error):
    # Unpickling one of vLLM's errors would import vLLM into the test process.
    if not type(error).__module__.startswith("vllm"):
        with contextlib.suppress(Exception):
            return pickle.loads(pickle.dumps(error))
    return HostError(repr(error))


if __name__ == "__main__":
    # Errors must name their class by the module's real name, not by `__main__`.
    from tests.support import host

    host._serve(sys.argv[1], sys.argv[2] == "1", Connection(int(sys.argv[3])))
