"""Every part of a greedy answer equals the tiny model's reference, whatever else varies."""

import contextlib
import json
import random
import re
from dataclasses import replace

import pytest
from ascend_patches_testbed import tiny_model

from tests.e2e.whole import cases
from tests.e2e.whole.client import ask, ask_all
from tests.e2e.whole.disturbances import DISTURBANCES
from tests.e2e.whole.expected import SECOND_END, difference
from tests.e2e.whole.report import assert_no_faults
from tests.e2e.whole.servers import TINY, Served


@pytest.fixture(scope="module", params=[setup.as_parameter() for setup in TINY])
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    tiny_model.write_model(folder / "tiny", layers=1 + ("pipeline" in request.param.arguments))
    ends = {"eos_token_id": [tiny_model.EOS, SECOND_END]}
    (folder / "tiny" / "generation_config.json").write_text(json.dumps(ends))
    # One block is vLLM's own, so two of eight requests can grow into a second one.
    served = Served(request.param, folder, "tiny", "--num-gpu-blocks-override=11")
    with contextlib.closing(served):
        yield served


def assert_right(server, requests, answers):
    pairs = zip(requests, answers, strict=True)
    assert_no_faults(requests, [difference(*pair, server.setup.reasoning) for pair in pairs])


# It comes first, so each server starts on another mix of options.
@pytest.mark.parametrize("kind", [cases.mixes, cases.stop_strings, cases.near_max_tokens])
def test_answers_in_a_crowd(server, kind):
    requests = cases.generate(kind, server.setup)
    assert_right(server, requests, ask_all(server.http, requests))
    accepted = server.count("spec_decode_num_accepted_tokens")
    assert not server.setup.drafts or 0 < accepted < server.count("spec_decode_num_draft_tokens")


def test_a_structured_answer_stops_only_where_it_fits_its_grammar(server):
    def fault(pattern, request, answer):
        # With `ignore_eos`, vLLM goes on freely after the grammar's end.
        fits = re.fullmatch(pattern, answer.text) and answer.finish == "stop"
        if request.options.get("ignore_eos"):
            fits = re.match(pattern, answer.text) and answer.finish == "length"
        return answer.error or (None if fits else f"text {answer.text!r}, for {answer.finish}")

    patterns, requests = zip(*cases.grammars(server.setup), strict=True)
    assert_no_faults(requests, map(fault, patterns, requests, ask_all(server.http, requests)))


def test_invalid_requests_are_refused_and_harm_none_beside_them(server):
    requests = cases.generate(cases.mixes, server.setup)[: len(cases.INVALID)] + cases.INVALID
    random.Random(server.setup.name).shuffle(requests)

    def fault(request, answer):
        if request not in cases.INVALID:
            return difference(request, answer, server.setup.reasoning)
        return None if str(answer.error).startswith("400") else f"no 400, but {answer}"

    assert_no_faults(requests, map(fault, requests, ask_all(server.http, requests)))


def test_preempted_answers(server):
    requests, before = (
        cases.generate(cases.long_answers, server.setup),
        server.count("num_preemptions"),
    )
    assert_right(server, requests, ask_all(server.http, requests))
    assert server.count("num_preemptions") > before


@pytest.mark.parametrize("disturbance", DISTURBANCES)
def test_disturbed_answers(server, disturbance):
    requests, calls = cases.generate(cases.long_answers, server.setup)[:3], []
    requests += cases.generate(cases.mixes, server.setup)[:8]
    answers = ask_all(server.http, requests, lambda: calls.append(disturbance(server)))
    assert_right(server, requests, answers)
    assert calls


@pytest.mark.matrix
@pytest.mark.vllm(">=0.17")
def test_a_pause_that_aborts_cuts_each_answer_short_and_changes_no_token(server):
    requests = cases.generate(cases.long_answers, server.setup)
    turns = [("/pause?mode=abort", "/resume")]
    answers = ask_all(server.http, requests, lambda: turns and server.post(*turns.pop()))

    def fault(request, answer):
        if answer.finish != "abort":
            return difference(request, answer, server.setup.reasoning)
        if not (count := answer.usage[1]):
            return f"ids {answer.ids} with no usage" if answer.ids else None
        shorter = replace(request, options=request.options | {"max_tokens": count})
        ended = replace(answer, finish="length")
        return difference(shorter, ended, server.setup.reasoning)

    assert_no_faults(requests, map(fault, requests, answers))
    assert any(answer.finish == "abort" for answer in answers)
    assert_right(server, requests[:2], ask_all(server.http, requests[:2]))


@pytest.mark.parametrize("alone", [True, False], ids=["alone", "in_a_crowd"])
def test_answers_that_reach_the_models_length(server, alone):
    requests = cases.generate(cases.near_max_model_len, server.setup)
    answers = [ask(server.http, x) for x in requests] if alone else ask_all(server.http, requests)
    assert_right(server, requests, answers)
