"""Each test starts the package afresh in this process, on the installed vLLM, and reverts it."""

import functools
import os
from contextlib import ExitStack

import pytest

import ascend_patches
from ascend_patches import runtime
from ascend_patches.checks import machine
from ascend_patches.patching import process
from ascend_patches.registry import loader
from tests.support.ascend_rules import launch_rules


@pytest.fixture(scope="session", autouse=True)
def _worker(session_mocker):
    ascend_patches.revert()
    machine.start()
    # Reading the registry would be most of what a start costs.
    cached = functools.cache(loader.load)
    session_mocker.patch.object(loader, "load", lambda sites=(): cached(tuple(sites)))


@pytest.fixture
def start(mocker):
    """Do what a new process would with these settings. Strict, so no fallback hides a kernel."""
    from vllm import envs

    mocker.patch.dict(envs.environment_variables)
    mocker.patch.dict(os.environ)

    def start(profile="910b", *, without=(), strict=True, **settings):
        ascend_patches.revert()
        for name in [name for name in os.environ if name.startswith("ASCEND_PATCH")]:
            del os.environ[name]
        os.environ.update(
            {f"ASCEND_PATCH_{patch.upper()}": "0" for patch in (*without, "launch_grid")},
            ASCEND_PATCHES_DEVICE=profile,
            ASCEND_PATCHES_STRICT=str(strict),
            **settings,
        )
        runtime.calls.clear()
        process.manager.cache_clear()
        process.manager().start()

    yield start
    ascend_patches.revert()


@pytest.fixture
def rules():
    """Put `launch_rules` in force for the rest of the test, and give its list of launches."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(launch_rules(*args, **options))


@pytest.fixture
def warnings_logged(mocker):
    warn = mocker.patch.object(runtime.logger, "warning")
    return lambda: [call.args[0] % call.args[1:] for call in warn.call_args_list]
