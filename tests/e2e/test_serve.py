"""Options through `vllm serve`, whose front end, engine and workers are separate processes."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from ascend_patches_testbed import tiny_model

from tests.e2e import judge, scenarios
from tests.e2e.engines import Engine, release, release_is
from tests.e2e.odd_requests import ODD_REQUESTS
from tests.e2e.operating import processes
from tests.e2e.operating.conftest import Server, eventually
from tests.e2e.options import OPTIONS
from tests.e2e.requests import Answer, Completion

# The completions API returns these in another form, or does not take them on every release.
_OFFLINE_ONLY = ("logprob", "bad_words", "thinking", "repetition_detection")
# A start takes most of a minute, so the releases share the combinations.
_CHIP, _RANKS = {"0.18": ("310p", 1), "0.26": ("310p", 2)}.get(release(), ("910b", 2))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    with Server(folder, _CHIP, _RANKS, ASCEND_PATCHES_AUDIT="1").running() as running:
        yield running


@pytest.fixture
def complete(server):
    def complete(request):
        body = {"model": "tiny", "prompt": request.prompt, "return_token_ids": True}
        reply = server.http.post("/v1/completions", json=body | request.options)
        if reply.status_code == httpx.codes.BAD_REQUEST:
            return Answer(refusal=reply.json()["error"]["message"])
        assert reply.is_success, reply.text + processes.tail(server.log)
        choices = reply.json()["choices"]
        return Answer([Completion(c["token_ids"], c["finish_reason"], c["text"]) for c in choices])

    return complete


def test_every_port_of_the_server_listens_on_loopback_only(server):
    front_end = psutil.Process(server.process.pid)
    sockets = [s for p in (front_end, *front_end.children(True)) for s in p.net_connections()]
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_every_self_check_passes_in_a_real_worker(server):
    verdicts = dict(re.findall(r"self-check of (\w+): (\w+)", server.log.read_text()))
    assert set(verdicts.values()) == {"right"}, verdicts
    assert ("v2_step" if release_is(">=0.35") else "v1_grammar_mask") in " ".join(verdicts)


def test_concurrent_clients_each_get_the_references_answer(server, complete):
    options = [o for o in OPTIONS if o.in_mixes and not any(x in o.name for x in _OFFLINE_ONLY)]
    requests = scenarios.crowd(random.Random(0), options, 12, long_share=0.3)
    with ThreadPoolExecutor(8) as clients:
        answers = list(clients.map(complete, requests))
    assert [answer.refusal for answer in answers if answer.refusal] == []
    judge.check_distribution(judge.check_all(requests, answers, Engine("serve")).places)
    # Every step was audited, and right ones raise no alarm.
    assert eventually(lambda: sum(server.series("audits_total")))
    assert _RANKS == 1 or eventually(lambda: min(server.series("token_checks_total")))
    assert server.series("disagreements_total") == [0] * _RANKS
    assert not re.search("the audit found|an audit of", server.log.read_text()), processes.tail(
        server.log
    )


def test_a_stop_id_past_the_vocabulary_is_refused_and_the_server_goes_on(complete):
    assert str(tiny_model.VOCAB) in complete(ODD_REQUESTS["a stop id past the vocabulary"]).refusal
    request = ODD_REQUESTS["min_p of 1"]
    assert complete(request).completions[0].tokens == [9, 10, 11]


def test_null_fields_mean_their_defaults_and_completions_take_bad_words(server):
    body = {"model": "tiny", "temperature": 0, "max_tokens": None}
    reply = server.http.post("/v1/completions", json=body | {"prompt": [8], "bad_words": ["w009"]})
    assert reply.json()["choices"][0]["text"] == tiny_model.text(10, 11, 8) * 5 + "w010"
    body |= {"messages": [{"role": "user", "content": "w008"}], "max_tokens": 2}
    reply = server.http.post(
        "/v1/chat/completions", json=body | {"logprobs": True, "top_logprobs": None}
    )
    named = [entry["token"] for entry in reply.json()["choices"][0]["logprobs"]["content"]]
    assert named == ["w009", "w010"]


def test_a_stream_has_the_whole_answers_text_offsets_and_usage(server):
    body = {"model": "tiny", "prompt": [8], "temperature": 0, "logprobs": 0}
    body["stop"] = ["1w008", "11w"]
    whole = server.http.post("/v1/completions", json=body).json()
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    events = server.http.post("/v1/completions", json=body).text.split("data: ")[1:-1]
    *chunks, last = map(json.loads, events)
    for parts, usage in (([whole], whole["usage"]), (chunks, last["usage"])):
        choices = [part["choices"][0] for part in parts]
        assert "".join(choice["text"] for choice in choices) == "w009w010w0"
        assert [at for c in choices for at in c["logprobs"]["text_offset"]] == [0, 4, 8, 12]
        assert (choices[-1]["stop_reason"], usage["completion_tokens"]) == ("11w", 4)
