"""`verify --url` as a user runs it, on a machine that has no torch and no vLLM."""

import importlib
import itertools
import json
import shlex
import socket

import httpx
import pytest

from tests.ut.remote.fake_server import Fake

FIRST = ("greedy", "max_tokens", "stop_token_ids")
KEY = "sk-not-for-print"
PAGE = "<html><body>Please log in</body></html>"


@pytest.fixture
def fake():
    with Fake().serving() as server:
        yield server


@pytest.fixture
def waits(bare, mocker):
    return mocker.patch.object(importlib.import_module("time"), "sleep")


@pytest.fixture
def verify(bare, fake, waits):
    bare.set(OPENAI_API_KEY=KEY)

    def run(*arguments, url=fake.url, probes=FIRST):
        code, out, err = bare.cli("verify", "--url", url, *probes, *arguments)
        assert KEY not in out + err
        return code, json.loads(out) if out and "--json" in arguments else out, err

    return run


def verdicts(report):
    return [result["verdict"] for result in report["results"]]


def error(status, message):
    return status, {"error": {"message": message}}


def from_stop_ids_on(fake, reply):
    """The third probe is the first to send them."""

    def instead(route, body):
        if any("stop_token_ids" in body for _, body, _ in fake.heard):
            return reply(route, body)

    fake.instead = instead


def test_a_right_server_passes_with_a_progress_bar(verify, fake):
    code, report, progress = verify("--json")
    assert (code, report["ok"], verdicts(report)) == (0, True, ["right"] * 3)
    assert report.keys() == {"ok", "server", "results", "not_offered", "stopped"}
    assert (report["server"]["model"], report["server"]["vllm"]) == ("counter", "0.23.0")
    assert "stop_token_ids:" in progress
    assert "/3 [" in progress
    assert {key for _, _, key in fake.heard} == {f"Bearer {KEY}"}


def test_no_request_leaves_an_option_to_the_models_generation_config(verify, fake):
    verify("--model", "adapter", url=f"{fake.url}/v1/")
    neutral = {
        "temperature": 0,
        "top_k": 0,
        "top_p": 1,
        "repetition_penalty": 1,
        "model": "adapter",
    }
    bodies = [body for route, body, _ in fake.heard if route == "/v1/completions"]
    assert bodies
    assert all(body.items() >= neutral.items() for body in bodies)


def test_a_wrong_option_shows_a_request_that_repeats_it_and_the_patch(verify, fake):
    code, text, _ = verify(probes=["min_tokens"])  # this model says the stop token all the same
    lines = dict(line.strip().split("  ", 1) for line in text.splitlines() if line[:2] == "  ")
    _, url, *_, body = shlex.split(lines["request"])
    body = json.loads(body)
    tokens = httpx.post(url, json=body, trust_env=False).json()["choices"][0]["token_ids"]
    assert code == 1
    assert lines["expected"].startswith(f"any token but {body['stop_token_ids'][0]} at index")
    assert lines["got"].strip() == f"the tokens {tokens}"
    assert lines["fixed by"].startswith("min_tokens")


def test_a_probe_does_not_take_the_blame_for_one_that_it_builds_on(verify, fake):
    fake.ignored = ["stop_token_ids"]
    report = verify("--json", probes=["min_tokens"])[1]
    assert verdicts(report) == ["right", "right", "wrong", "could not tell"]


def test_a_fault_that_does_not_repeat_is_not_called_wrong(verify, fake):
    count = itertools.count()

    def once(route, body):
        if "stop_token_ids" in body and not next(count):
            return fake.answer(route, body | {"stop_token_ids": []})

    fake.instead = once
    code, report, _ = verify("--json")
    assert (code, verdicts(report)[-1]) == (0, "could not tell")
    assert report["results"][-1]["request"]["body"]["stop_token_ids"]


def test_a_refusal_and_an_option_that_the_release_lacks_are_not_wrong(verify, fake):
    fake.instead = lambda _, body: "stop_token_ids" in body and error(400, "Not with drafts.")
    code, report, _ = verify("--json", probes=[*FIRST, "repetition_detection"])
    assert (code, verdicts(report)) == (0, ["right", "right", "refused"])
    assert report["results"][-1]["reason"] == "status 400: Not with drafts."
    assert report["not_offered"] == ["repetition_detection"]


def test_status_500_from_a_server_that_lives_on_is_wrong(verify, fake):
    fake.instead = lambda _, body: "stop_token_ids" in body and error(500, f"\x1b[2J{KEY}")
    code, report, _ = verify("--json")
    assert (code, verdicts(report)[-1]) == (1, "wrong")
    assert report["results"][-1]["got"] == r"status 500: \x1b[2J$OPENAI_API_KEY"


def test_a_server_with_no_logprobs_is_checked_as_far_as_it_can_be(verify, fake):
    fake.instead = lambda _, body: "logprobs" in body and error(400, "max_logprobs is 0")
    code, report, _ = verify("--json", probes=[*FIRST, "logprobs"])
    assert (code, verdicts(report)) == (0, ["could not tell", "right", "right", "refused"])
    assert verify(probes=["greedy"])[0] == 2  # nothing was learnt


@pytest.mark.parametrize(
    "death", [(0, ""), error(500, "EngineDead"), error(400, "EngineDead"), (502, PAGE)]
)
def test_a_server_that_dies_halfway_keeps_the_verdicts_so_far(verify, fake, death):
    from_stop_ids_on(fake, lambda *_: death)
    code, text, message = verify(probes=[*FIRST, "ignore_eos", "min_tokens"])
    assert code == 1
    assert "the server died during the probe of stop_token_ids" in message
    assert text.endswith("2 right, 2 could not tell, 1 crash\n")
    assert '"stop_token_ids":[' in text
    assert f"ascend-patches verify --url {fake.url} ignore_eos\n" in text  # not min_tokens


def test_no_server(verify):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        code, out, message = verify(url="http://{}:{}".format(*unheard.getsockname()))
    assert (code, out) == (2, "")
    assert "Check the address, and that the server runs" in message


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (error(401, f"{KEY} is wrong"), "It rejects the key in OPENAI_API_KEY"),
        ((200, PAGE), "an HTML page (status 200)"),
        ((502, PAGE), "an HTML page (status 502)"),
        ((200, [1]), "an answer that is not vLLM's"),
        ((200, {"data": []}), "lists no model"),
        (error(429, "Slow down"), "status 429, too many requests"),
    ],
)
def test_a_server_that_cannot_be_checked_gets_a_clear_message(verify, fake, reply, words):
    fake.instead = lambda *_: reply
    code, out, message = verify()
    assert (code, out) == (2, "")
    assert words in message


@pytest.mark.parametrize(
    ("key", "words"), [("", "Put its API key in OPENAI_API_KEY"), (f"{KEY}\nx", "cannot carry")]
)
def test_a_key_that_is_missing_or_cannot_be_sent(verify, fake, bare, key, words):
    bare.set(OPENAI_API_KEY=key)
    fake.instead = lambda *_: error(401, "Unauthorized")
    assert words in verify()[2]


def test_a_few_429s_are_waited_out(verify, fake, waits):
    count = itertools.count()
    fake.instead = lambda *_: next(count) % 20 < 2 and (429, "", ("Retry-After", "7"))
    assert verify()[0] == 0
    waits.assert_any_call(7)


@pytest.mark.parametrize(
    ("reply", "words"), [((429, ""), "too many requests"), ((200, PAGE), "an HTML page")]
)
def test_a_proxy_that_steps_in_halfway_is_no_fault_of_the_server(verify, fake, reply, words):
    from_stop_ids_on(fake, lambda *_: reply)
    code, report, message = verify("--json")
    assert (code, report["ok"]) == (2, False)
    assert verdicts(report) == ["right", "right", "could not tell"]
    assert words in report["stopped"]
    assert words in message


def test_ctrl_c_keeps_the_verdicts_so_far(verify, fake, waits):
    from_stop_ids_on(fake, lambda *_: (429, ""))
    waits.side_effect = [None, *[KeyboardInterrupt] * 9]
    code, report, _ = verify("--json")
    assert (code, verdicts(report)) == (2, ["right", "right", "could not tell"])
    assert report["stopped"] == "it was interrupted."


def test_it_contacts_only_the_given_address(verify, fake, bare):
    with Fake().serving() as other:
        names = ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY")
        bare.set(**dict.fromkeys(names, other.url), no_proxy="", NO_PROXY="")
        assert verify()[0] == 0
        fake.instead = lambda route, _: (307, "", ("Location", other.url + route))
        assert "a redirect (status 307), which is never followed" in verify()[2]
    assert other.heard == []


@pytest.mark.parametrize("sign", ["running", "started"])
def test_it_refuses_a_server_in_use_whatever_the_user_says(verify, fake, waits, sign):
    waits.side_effect = lambda _: setattr(fake, sign, 1)
    code, _, message = verify("--idle")
    assert code == 2
    assert "has other traffic" in message
    assert [body for _, body, _ in fake.heard if body] == []


def test_it_stops_when_one_request_of_another_client_arrives(verify, fake):
    count = itertools.count()

    def arrives(route, body):
        fake.started += route == "/metrics" and not next(count)

    from_stop_ids_on(fake, arrives)
    code, report, _ = verify("--json", probes=[*FIRST, "ignore_eos"])
    assert (code, verdicts(report)) == (2, ["right", "right", "could not tell", "could not tell"])
    assert "other traffic has arrived" in report["stopped"]
    assert not any("ignore_eos" in body for _, body, _ in fake.heard)


def test_a_request_that_the_engine_refuses_late_is_not_taken_for_other_traffic(verify, fake):
    def refuse_late(route, body):
        if "stop_token_ids" in body:
            fake.answer(route, body)
            return error(400, "No token is left.")

    fake.instead = refuse_late
    code, report, _ = verify("--json")
    assert (code, report["stopped"], verdicts(report)[2]) == (0, None, "refused")


def test_it_asks_for_idle_where_it_cannot_see_the_traffic(verify, fake):
    fake.has_metrics = False
    assert "add --idle" in verify()[2]
    assert [body for _, body, _ in fake.heard if body] == []
    code, report, _ = verify("--idle", "--json")
    assert (code, report["server"]["traffic_watched"]) == (0, False)


@pytest.mark.parametrize(
    "form", ["{}", "ftp://{}", f"http://me:{KEY}@{{}}", f"http://{{}}/?key={KEY}", "http://{}x", ""]
)
def test_a_bad_url_is_refused_and_not_repeated(verify, fake, form):
    code, _, message = verify(url=form.format(fake.url.removeprefix("http://")))
    assert (code, fake.heard) == (2, [])
    assert "http://HOST:PORT" in message


def test_other_bad_input(verify, bare):
    assert "Did you mean counter?" in verify("--model", "countr")[2]
    assert "Did you mean top_k?" in verify(probes=["topk"])[2]
    assert "Add its --url" in bare.cli("verify", "--idle")[2]
