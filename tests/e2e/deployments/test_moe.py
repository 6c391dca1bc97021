"""With MTP and each kind of parallelism, answers are right and reports are true of every worker."""

import contextlib

import numpy as np
import pytest
from ascend_patches_testbed.tiny_model import VOCAB, logits_after, text

from tests.e2e.deployments.moe_servers import Deployed, Deployment, assert_right
from tests.e2e.operating.conftest import eventually
from tests.e2e.requests import Request
from tests.e2e.whole import cases
from tests.e2e.whole.client import ask, ask_all
from tests.e2e.whole.conftest import server as server

_EXPERTS = "--enable-expert-parallel"
DEPLOYMENTS = [
    Deployment("0.23", "310p", mtp=True, ranks=2, settings="reduce", in_ci=True),
    Deployment("0.23", "310p", mtp=True, replicas=2, settings="lm_head", in_ci=True),
    Deployment("0.23", "310p", stages=3),
    Deployment("0.23", "910b", mtp=True),
    Deployment("0.26", "310p", mtp=True, stages=2),
    Deployment("0.35", "310p", mtp=True),
    Deployment("0.35", "910b", arguments=_EXPERTS, mtp=True, replicas=2, settings="lm_head"),
    Deployment("0.35", "910b", mtp=True, stages=3),
]


@pytest.fixture(scope="module", params=[each.as_parameter() for each in DEPLOYMENTS])
def served(request, tmp_path_factory):
    with contextlib.closing(Deployed(request.param, tmp_path_factory.mktemp("moe"))) as served:
        yield served


def penalised(count):
    options = {"max_tokens": 6, "frequency_penalty": 0.3, "ignore_eos": True}
    return [Request(text(8 + index), options) for index in range(count)]


def sampling_patch(server):
    if server.setup.release != "0.35":
        return "v1_penalties"
    return "v2_step_310p" if server.setup.chip == "310p" else "v2_penalties"


# It comes first, while every replica's generator is as its start left it.
def test_replicas_draw_differently_unless_the_request_has_a_seed(server):
    def answers(**options):
        options |= {"temperature": 2, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
        for index in range(server.setup.replicas):
            with server.replica(index) as replica:
                yield tuple(ask(replica, Request(text(8), options)).ids)

    assert len(set(answers())) == server.setup.replicas
    (seeded,) = set(answers(seed=1))
    assert len(seeded) == 8


@pytest.mark.parametrize("kind", [cases.mixes, cases.near_max_tokens, cases.near_max_model_len])
def test_whole_answers(server, kind):
    assert_right(server.http, cases.generate(kind, server.setup))
    accepted = server.count("spec_decode_num_accepted_tokens")
    assert not server.setup.mtp or 0 < accepted < server.count("spec_decode_num_draft_tokens")


def test_prompts_get_their_logprobs_on_one_replica_and_on_all(server):
    options = {"max_tokens": 3, "echo": True, "logprobs": 2}
    # The longest is split between steps.
    requests = [Request(text(*range(8, 8 + size)), options) for size in (2, 40, 230)]
    with server.replica(server.setup.replicas - 1) as last:
        assert_right(last, requests)
    assert_right(server.http, requests + penalised(2))


def test_prompts_that_are_split_between_steps(server):
    sizes = (236, 100, 236, 7, 236)
    assert_right(server.http, [Request(text(8) * size, {"max_tokens": 8}) for size in sizes])


def test_random_tokens_keep_to_top_k_and_all_ranks_draw_the_same(server):
    options = {"temperature": 2, "top_k": 4, "max_tokens": 8, "ignore_eos": True}
    requests = [Request(text(8), options | {"return_token_ids": True})] * 5
    answers = [answer.ids for answer in ask_all(server.http, requests)]
    places = {
        np.argsort(-logits_after(last)).tolist().index(token)
        for ids in answers
        for last, token in zip([8, *ids[:7]], ids, strict=True)
    }
    assert {0} < places <= {0, 1, 2, 3}
    assert len(set(map(tuple, answers))) > 1
    if server.setup.ranks > 1:

        def checked():
            return {who for who, count in server.of_workers("token_checks_total").items() if count}

        assert eventually(lambda: checked() == server.setup.samplers)
    assert server.of_workers("disagreements_total") == dict.fromkeys(server.setup.workers, 0)


def test_calls_are_counted_only_where_requests_are_sampled(server):
    def callers():
        calls = server.of_workers("calls_total", patch=sampling_patch(server))
        return {who for who, count in calls.items() if count}

    for index in range(server.setup.replicas):
        with server.replica(index) as replica:
            assert_right(replica, penalised(1))
    assert eventually(lambda: callers() == server.setup.samplers), callers()


def test_disable_reaches_every_worker_even_of_an_idle_replica(server):
    patch, everyone = sampling_patch(server), server.setup.workers

    def switch(order, state):
        code, report = server.host.command(order, patch)
        states = [each for engine in report["engines"] for each in engine["states"]]
        assert (code, states) == (0, [state] * len(everyone))
        assert eventually(lambda: [x["state"] for x in server.host.ranks(patch)] == states)
        labels = {"patch": patch, "state": state}
        assert eventually(lambda: server.of_workers("state", **labels).keys() == everyone)

    switch("disable", "disabled")
    switch("enable", "applied")
    assert_right(server.http, penalised(2))


def test_every_worker_has_passed_its_self_check_and_its_audits(server):
    everyone = server.setup.workers
    report = server.host.healthy_report()
    assert sorted(worker["rank"] for worker in report["workers"]) == list(range(len(everyone)))
    for worker in report["workers"]:
        verdicts = [patch["verdict"] for patch in worker["patches"] if patch["verdict"]]
        assert verdicts
        assert [each for each in verdicts if not each.startswith("right")] == []
    assert server.of_workers("up") == dict.fromkeys(everyone, 1)


BOTH = Deployment("0.26", "310p", arguments=_EXPERTS, replicas=2, settings="reduce lm_head")


@pytest.mark.parametrize("deployment", [BOTH.as_parameter()])
def test_reduce_sample_with_a_shared_head_is_refused_at_the_start(deployment, tmp_path):
    with Deployed(deployment, tmp_path).host.started() as host:
        assert host.process.wait(600) != 0
    assert "With both enable_reduce_sample and lmhead_tensor_parallel_size" in host.log.read_text()


@pytest.mark.parametrize("deployment", [BOTH.as_parameter()])
def test_without_that_refusal_half_of_the_vocabulary_is_lost(deployment, tmp_path):
    with contextlib.closing(Deployed(deployment, tmp_path)) as served:
        served.host.env["ASCEND_PATCH_REQUEST_CHECKS"] = "0"
        options = {"max_tokens": 1, "return_token_ids": True}
        with served.alive().replica(0) as first:
            said = [ask(first, Request(text(last), options)).ids for last in (8, 3)]
    assert said[0] == [9]
    assert said[1][0] < VOCAB // 2 < logits_after(3).argmax()
