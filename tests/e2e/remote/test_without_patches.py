"""With the patches off, `verify --url` finds each kind of fault of the table's left side."""

import pytest

from tests.e2e.remote.servers import Checked, having

pytestmark = pytest.mark.matrix
PENALTIES = "presence_penalty frequency_penalty repetition_penalty"
ASYNC_NOISE = '--additional-config={"enable_async_exponential":true}'
REDUCE = '--additional-config={"enable_reduce_sample":true} --tensor-parallel-size=2'


def cell(release, engine, wrong="", crash="", more="", name="", **host):
    """A probe that kills the server hides those after it, so a server has one such at most."""
    verdicts = dict.fromkeys(wrong.split(), "wrong") | dict.fromkeys(crash.split(), "crash")
    words = (release, engine, name, host.get("chip"), host.get("real") and "real")
    return pytest.param(
        *(engine, more.split(), host, verdicts),
        id="-".join(filter(None, words)),
        marks=pytest.mark.vllm(f"=={release}.*"),
    )


CELLS = [
    cell("0.13", "eagle", "stop min_tokens logit_bias bad_words temperature"),
    cell("0.13", "sync", crash="structured_outputs"),
    cell(
        "0.18",
        "async",
        f"bad_words seed top_k_with_top_p allowed_token_ids logprobs_mode {PENALTIES} isolation",
        "odd_requests",
        real=True,
    ),
    cell("0.18", "ngram", "stop", "logprobs"),
    cell("0.23", "eagle", "stop min_tokens thinking_token_budget", "presence_penalty"),
    cell("0.23", "raw-logits", "logprobs_mode prompt_logprobs"),
    cell("0.23", "sync", "seed", more=ASYNC_NOISE, name="early-noise"),
    cell("0.26", "processed-logits", "logprobs_mode logprob_token_ids"),
    cell("0.26", "sync", crash="top_k", more="--model-runner=v2", name="v2", chip="910b"),
    cell("0.26", "sync", crash="greedy", more=REDUCE, name="reduce"),
    cell(
        "0.35",
        "async",
        "min_tokens thinking_token_budget logprobs_mode logprob_token_ids",
        "prompt_logprobs",
    ),
]


@pytest.mark.parametrize(("engine", "more", "host", "verdicts"), CELLS)
def test_it_finds_the_faults_and_names_a_patch(tmp_path, engine, more, host, verdicts):
    with Checked(tmp_path, engine, "--without-patches", *more, **host).running() as server:
        results = server.results(*verdicts)
    print(*results.values(), sep="\n")
    assert {name: results[name].verdict for name in verdicts} == verdicts
    assert all(result.patches for result in having(results, "wrong", "crash").values())
