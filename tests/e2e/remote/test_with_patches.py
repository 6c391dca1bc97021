"""With the patches on, `verify --url` finds nothing, until an option is broken on purpose."""

import contextlib
import re

import pytest

from ascend_patches.remote.check import UNTOLD, check
from ascend_patches.remote.connection import Unusable
from tests.e2e.operating.conftest import eventually
from tests.e2e.remote.breaks import BREAKS
from tests.e2e.remote.servers import BREAKABLE, Checked, having

pytestmark = pytest.mark.vllm("==0.26.*")  # its API has every option that can be judged
matrix = pytest.mark.matrix
# One for each kind of judge.
IN_CI = ("min_tokens", "top_k", "stop", "logprobs")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("remote")
    with Checked(folder, "async", program=BREAKABLE).running() as running:
        yield running


@contextlib.contextmanager
def switched_on(server, name, content=""):
    (server.folder / name).write_text(content)
    try:
        yield
    finally:
        (server.folder / name).unlink()


def test_every_option_is_right(server):
    findings = check(server.url, seed=0)
    assert [each for each in findings.results if each.verdict != "right"] == []
    assert findings.not_offered == ["watermarking"]
    assert findings.server["logprobs_mode"] == server.mode
    assert findings.server["requests"] < 700


def test_a_mode_other_than_the_stated_one_is_wrong(server):
    findings = check(server.url, logprobs_mode="raw_logprobs", names=["logprobs_mode"], seed=0)
    assert [each.option for each in findings.results if each.verdict == "wrong"] == [
        "logprobs_mode"
    ]


def test_it_refuses_a_server_that_is_answering_another_client(server):
    request = {"prompt": [8], "max_tokens": 250, "n": 64, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=request) as answer:
        chunks = answer.iter_lines()
        next(chunks)
        with pytest.raises(Unusable, match="has other traffic"):
            check(server.url, is_idle=True)
    idle = re.compile(r"^vllm:num_requests_(?:running|waiting)\{.*\} 0.0$", re.MULTILINE)
    assert eventually(lambda: len(idle.findall(server.http.get("/metrics").text)) == 2)


@pytest.mark.parametrize(
    "option", [pytest.param(name, marks=[] if name in IN_CI else matrix) for name in BREAKS]
)
def test_a_broken_option_is_named(server, option):
    # Isolation's crowd is made of other probes' requests, and a mix of options found right.
    others = {"isolation": ["allowed_token_ids"], "mixes": ["logit_bias", "min_tokens"]}
    with switched_on(server, "broken", option):
        results = server.results(option, *others.get(option, ()))
    leaked = others["isolation"] if option == "isolation" else ()
    assert results[option].verdict == "wrong"
    assert having(results, "wrong", "crash").keys() <= {option, *leaked}


@matrix
def test_a_filter_does_not_take_the_blame_for_the_temperature(server):
    with switched_on(server, "broken", "temperature"):
        results = server.results("top_k", "top_p", "min_p")
    assert having(results, "wrong", "crash").keys() == {"temperature"}
    assert having(results, UNTOLD).keys() == {"top_k", "top_p", "min_p"}


@matrix
@pytest.mark.parametrize("seed", range(20))
def test_ties_and_noise_raise_no_false_alarm(server, seed):
    with switched_on(server, "noisy"):
        results = server.results(seed=seed)
    assert having(results, "wrong", "crash", "refused") == {}
    assert len(having(results, UNTOLD)) <= 3
