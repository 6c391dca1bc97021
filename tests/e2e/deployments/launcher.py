"""Starts a trainer's ranks as torchrun does, and calls them all at once."""

import contextlib
import itertools
import json
import sys
from multiprocessing.connection import Listener

import pytest
from ascend_patches_testbed import tiny_model

from tests.e2e.engines import release
from tests.e2e.operating import processes
from tests.e2e.operating.conftest import Server, reserved_address
from tests.e2e.requests import Request
from tests.e2e.whole import cases
from tests.e2e.whole.client import Answer
from tests.e2e.whole.expected import SECOND_END, difference
from tests.e2e.whole.report import assert_no_faults
from tests.e2e.whole.servers import Setup

_SECONDS = 600


class RankError(Exception):
    """A rank has raised an error, or has exited."""


class Trainer:
    """`arguments` are those of `LLM`, and `settings` are environment variables.

    Its chip is a 910B. On a 310P, vllm-ascend lacks a collective that this launcher needs.
    """

    def __init__(self, folder, runner, /, settings=None, **arguments):
        self.folder = folder
        sizes = [arguments.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline")]
        self.size = sizes[0] * sizes[1] * arguments.get("data_parallel_size", 1)
        self.logs = [folder / f"rank{rank}.log" for rank in range(self.size)]
        self.operator = Server(folder, **settings or {})  # only its commands are used
        self.arguments = {"distributed_executor_backend": "external_launcher", **arguments}
        self._command = [sys.executable, "-m", f"{__package__}.trainer", runner]
        write_model(folder / "tiny", layers=sizes[1])

    @contextlib.contextmanager
    def running(self):
        host, port = reserved_address().split(":")
        env = self.operator.env | {"MASTER_ADDR": host, "MASTER_PORT": port}
        env |= {"WORLD_SIZE": str(self.size), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(Listener((host, 0), backlog=self.size))
            listener._listener._socket.settimeout(_SECONDS)
            command = [*self._command, json.dumps(listener.address)]
            for rank, log in enumerate(self.logs):
                own = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                stack.enter_context(processes.started(command, env | own, log))
            links = [stack.enter_context(listener.accept()) for _ in self.logs]
            self._links = sorted(links, key=lambda link: link.recv())
            self.each("start", model="tiny", **self.arguments)
            assert "Failed to load plugin" not in self.log(), self.log()
            yield self

    def begin(self, name, *args, **kwargs):
        for link in self._links:
            link.send((name, args, kwargs))

    def each(self, name, *args, **kwargs):
        """Each rank's result of that function of the trainer."""
        self.begin(name, *args, **kwargs)
        answers = [self._answer(link) for link in self._links]
        for (error, _), log in zip(answers, self.logs, strict=True):
            if error:
                print(processes.tail(log))
                raise RankError(error)
        return [result for _, result in answers]

    def generate(self, *requests):
        """The answers, on which all ranks agree."""
        first, *others = self.each("generate", requests)
        assert all(other == first for other in others)
        return first

    def log(self):
        return "".join(log.read_text() for log in self.logs)

    def _answer(self, link):
        with contextlib.suppress(EOFError, ConnectionError):
            return link.recv() if link.poll(_SECONDS) else ("it hangs", None)
        return "it has exited", None


def write_model(folder, layers=1):
    """The tiny model, with the second end token that the reference of whole answers knows."""
    tiny_model.write_model(folder, layers)
    ends = {"eos_token_id": [tiny_model.EOS, SECOND_END]}
    (folder / "generation_config.json").write_text(json.dumps(ends))


def mixes(count, start=0):
    """Greedy requests with mixes of options, each with one right answer."""
    return cases.generate(cases.mixes, Setup(release(), "310p"))[start : start + count]


def assert_whole_answers(trainer, requests):
    form = {"chat": False, "echo": False, "stream": False, "return_token_ids": True}
    asked = [{k: v for k, v in each.options.items() if k not in form} for each in requests]
    pairs = list(zip((each.prompt for each in requests), asked, strict=True))
    got = trainer.generate(*[(prompt, {"temperature": 0, **each}) for prompt, each in pairs])
    requests = [Request(prompt, each | form) for prompt, each in pairs]
    faults = [difference(x, _as_served(*y), False) for x, y in zip(requests, got, strict=True)]
    assert_no_faults(requests, faults)


def _as_served(output):
    ids, rows = output["ids"], output["logprobs"]
    answer = Answer(output["text"], ids, finish=output["finish"], stop=output["stop"])
    answer.usage = len(output["prompt"]), len(ids)
    if rows:
        answer.tokens = [tiny_model.text(token) for token in ids]
        answer.offsets = [0, *itertools.accumulate(map(len, answer.tokens[:-1]))]
        answer.logprobs = [row[token] for token, row in zip(ids, rows, strict=True)]
        answer.rivals = [
            {tiny_model.text(token): value for token, value in row.items() if value > -1e4}
            for row in rows
        ]
    return answer


def on(releases, *values, in_ci=False):
    """A parameter for some releases. CI leaves it out unless it says otherwise."""
    marks = [pytest.mark.vllm(releases), *([] if in_ci else [pytest.mark.matrix])]
    return pytest.param(*values, marks=marks)
