"""Starts a server for `verify --url`, with one of the conformance suite's engine settings."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from typing import NamedTuple

import psutil
from ascend_patches_testbed import tiny_model

from ascend_patches.remote.check import check
from tests.e2e.engines import engines_for
from tests.e2e.operating.conftest import RUNNER, Server
from tests.e2e.whole.servers import REAL_MODEL

BREAKABLE = f"{__package__}.breakable_server"
REAL = "--dtype=float32 --max-model-len=128 --max-num-seqs=32 --num-gpu-blocks-override=40"
# The self-check and the n-gram drafter's compiler would take longer than the probes.
_QUICK = {"NUMBA_DISABLE_JIT": "1", "ASCEND_PATCH_SELF_CHECK": "0"}
_AS_JSON = ("speculative_config", "additional_config")


def _for_the_real_model(engine):
    """It has no markers of thinking and no EAGLE head, and its attention splits in three."""
    engine = replace(engine, reasoning=False, ranks=3 if engine.ranks > 1 else 1)
    return replace(engine, drafts="ngram", async_scheduling=False) if engine.drafts else engine


class Checked(Server):
    def __init__(self, folder, engine, chip="310p", runner=RUNNER, real=False, **settings):
        engine = next(each for each in engines_for(chip, runner) if each.name == engine)
        engine = _for_the_real_model(engine) if real else engine
        super().__init__(folder, chip, engine.ranks, **_QUICK, **settings)
        self.url, self.mode = f"http://{self.address}", engine.logprobs_mode
        given = engine.arguments(folder, runner)
        self.arguments += [
            f"--model-runner={runner}",
            f"--logprobs-mode={self.mode}",
            "--async-scheduling" if engine.async_scheduling else "--no-async-scheduling",
            *(
                f"--{name.replace('_', '-')}={json.dumps(given[name])}"
                for name in _AS_JSON
                if name in given
            ),
            *["--reasoning-parser=deepseek_r1"] * engine.reasoning,
        ]
        if real:
            self.arguments[self.arguments.index("tiny")] = REAL_MODEL
            self.arguments += REAL.split()
        if engine.drafts == "eagle":
            tiny_model.write_drafter(folder / "eagle")

    def results(self, *names, seed=0):
        findings = check(self.url, logprobs_mode=self.mode, names=names, seed=seed)
        return {result.option: result for result in findings.results}


class _Fork(NamedTuple):
    pid: int

    def poll(self):
        return not psutil.pid_exists(self.pid)


class Unpatched(Checked):
    """One fork at a time, of the process that `forking` gives."""

    def __init__(self, parent, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self._parent = parent

    @contextlib.contextmanager
    def started(self):
        self.log.write_text("")
        port = f"--port={self.address.partition(':')[2]}"
        print(json.dumps([str(self.log), *self.arguments[3:], port]), file=self._parent.stdin)
        self.process = _Fork(int(self._parent.stdout.readline()))
        try:
            yield self
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)


def forking(folder, chip, runner):
    tiny_model.write_model(folder / "tiny")
    return subprocess.Popen(
        [sys.executable, "-m", f"{__package__}.forking_server", chip, runner],
        env=Server(folder, **_QUICK).env,
        cwd=folder,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        bufsize=1,
    )


def having(results, *verdicts):
    return {name: result for name, result in results.items() if result.verdict in verdicts}
