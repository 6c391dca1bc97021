"""The servers that the suite starts: a few in CI, and the rest with `-m matrix`."""

import contextlib
import json
from dataclasses import dataclass

import httpx
import pytest
from ascend_patches_testbed import tiny_model

from tests.e2e.engines import release_is
from tests.e2e.operating import processes
from tests.e2e.operating.conftest import Server

DRAFT_TOKENS = 3
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DRAFTERS = {
    "ngram": {"prompt_lookup_min": 1, "prompt_lookup_max": 2},
    "eagle": {"model": "eagle"},
}

# By its class, since its setting needs a KV connector. So it preempts, and hands nothing back.
_RECOMPUTE = "vllm_ascend.core.recompute_scheduler.AsyncRecomputeScheduler"


@dataclass(frozen=True)
class Setup:
    """What differs from the defaults of `vllm serve`."""

    release: str
    chip: str
    drafts: str = ""
    arguments: str = ""
    scheduler: str = ""  # one of vllm-ascend's own: balance, batch_job or recompute
    in_ci: bool = False

    @property
    def name(self):
        words = (
            f"{self.release} {self.chip} {self.drafts} {self.arguments} {self.scheduler}".split()
        )
        return "-".join(word.lstrip("-") for word in words)

    @property
    def reasoning(self):
        return "reasoning-parser" in self.arguments

    @property
    def most_requests(self):
        """Of one kind. The 910B's kernels are slow to interpret."""
        return None if self.chip == "310p" else 12

    def offers(self, option):
        return option != "thinking_token_budget" or (self.reasoning and release_is(">=0.23"))

    def as_parameter(self):
        marks = [pytest.mark.vllm(f"=={self.release}.*")]
        marks += [] if self.in_ci else [pytest.mark.matrix]
        return pytest.param(self, id=self.name, marks=marks)


_REASONING, _PRIORITY = "--reasoning-parser deepseek_r1", "--scheduling-policy priority"
TINY = [
    Setup("0.13", "310p"),
    Setup("0.18", "310p", "ngram", in_ci=True),
    Setup("0.18", "310p", "", f"{_REASONING} {_PRIORITY}"),
    Setup("0.18", "310p", scheduler="balance"),
    Setup("0.18", "310p", "", "--pipeline-parallel-size 2"),
    Setup("0.18", "910b", "eagle"),
    Setup("0.23", "310p", "eagle", _REASONING, in_ci=True),
    Setup("0.23", "310p", "", "--pipeline-parallel-size 2"),
    Setup("0.23", "310p", "eagle", scheduler="balance"),
    Setup("0.23", "310p", scheduler="recompute"),
    Setup("0.26", "310p", "eagle", _PRIORITY),
    Setup("0.26", "310p", "ngram", f"{_REASONING} --no-async-scheduling"),
    Setup("0.26", "310p", scheduler="batch_job"),
    Setup("0.26", "310p", scheduler="recompute"),
    Setup("0.35", "310p", in_ci=True),
    Setup("0.35", "910b", "eagle", _REASONING),
]
REAL = [
    Setup("0.23", "310p", "ngram"),
    Setup("0.35", "310p"),
]


class Served:
    """A server for a setup. It starts again if a test has killed it, so the others still tell."""

    def __init__(self, setup, folder, model, *arguments):
        self.setup, self._stack = setup, contextlib.ExitStack()
        # The n-gram drafter takes longer to compile than to run.
        settings = {"VLLM_SERVER_DEV_MODE": "1", "NUMBA_DISABLE_JIT": "1"}
        if setup.scheduler == "balance":
            settings["VLLM_ASCEND_BALANCE_SCHEDULING"] = "1"
        self._server = server = Server(folder, setup.chip, ranks=1, **settings)
        self.log = server.log
        server.arguments[server.arguments.index("tiny")] = model
        server.arguments += ["--served-model-name=tiny", *arguments, *setup.arguments.split()]
        if setup.drafts:
            tiny_model.write_drafter(folder / "eagle")
            drafts = {"method": setup.drafts, "num_speculative_tokens": DRAFT_TOKENS}
            server.arguments.append(
                f"--speculative-config={json.dumps(drafts | _DRAFTERS[setup.drafts])}"
            )
        if setup.scheduler == "batch_job":
            config = {"scheduler_config": {"batch_job_sched_config": {"enabled": True}}}
            server.arguments.append(f"--additional-config={json.dumps(config)}")
        if setup.scheduler == "recompute":
            server.arguments.append(f"--scheduler-cls={_RECOMPUTE}")
        # Connections are kept, as clients keep them, but for less long than the server does.
        limits = httpx.Limits(keepalive_expiry=1)
        self.http = httpx.Client(
            base_url=server.http.base_url, trust_env=False, timeout=120, limits=limits
        )

    def alive(self):
        with contextlib.suppress(httpx.TransportError):
            if self.http.get("/health").is_success:
                return self
        self.close()
        self._stack.enter_context(self._server.running())
        assert "self-check of" in self.log.read_text(), processes.tail(self.log)
        return self

    def close(self):
        self._stack.close()

    def post(self, *routes):
        for route in routes:
            self.http.post(route).raise_for_status()

    def count(self, metric):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(x.split()[-1]) for x in lines if x.startswith(f"vllm:{metric}_total"))
