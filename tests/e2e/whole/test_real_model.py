"""What the tiny model cannot show: spelling, and logits that depend on the whole cache."""

import contextlib
import itertools
import json
import re
from dataclasses import replace

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.e2e.requests import Request
from tests.e2e.whole import disturbances
from tests.e2e.whole.client import ask, ask_all
from tests.e2e.whole.report import assert_no_faults
from tests.e2e.whole.servers import REAL, REAL_MODEL, Served

ROUNDING = 0.02  # of a logprob
LENGTH = 64
PLANET = "The largest planet in our solar system is"
PROMPTS = [PLANET, "one two three one two three one", "鼹🙂鼹🙂鼹🙂", "def add(a, b):\n   "]


@pytest.fixture(scope="module", params=[setup.as_parameter() for setup in REAL])
def served(request, tmp_path_factory):
    sizes = [f"--max-model-len={LENGTH}", f"--max-num-batched-tokens={LENGTH}"]
    folder = tmp_path_factory.mktemp("whole")
    served = Served(request.param, folder, REAL_MODEL, "--dtype=float32", *sizes)
    with contextlib.closing(served):
        yield served


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(REAL_MODEL)


@pytest.fixture(scope="module")
def unlike_the_forward_pass(tokenizer):
    """Each token is judged given the ones before it, so a near tie may fall on either side."""
    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)

    @torch.inference_mode()
    def fault(answer):
        if answer.error or answer.usage != (len(answer.prompt_ids), len(answer.ids)):
            return answer.error or f"usage {answer.usage}, for {answer.ids}"
        ids = torch.tensor([answer.prompt_ids + answer.ids[:-1]])
        rows = model(ids, logits_to_keep=len(answer.ids)).logits[0].log_softmax(-1)
        chosen = rows[range(len(rows)), answer.ids]
        if (rows.amax(-1) - chosen).max() > ROUNDING:
            return f"ids {answer.ids}, where the best are {rows.argmax(-1).tolist()}"
        if answer.logprobs != pytest.approx(chosen.tolist(), abs=ROUNDING):
            return f"logprobs {answer.logprobs}, not {chosen.tolist()}"
        # The last character may lack some of its bytes.
        text = tokenizer.decode(answer.ids, skip_special_tokens=True).rstrip("\ufffd")
        return None if answer.text.rstrip("\ufffd") == text else f"text {answer.text!r}"

    return fault


def _scored(prompt, **options):
    return Request(prompt, {"logprobs": 1, "return_token_ids": True, "max_tokens": 8} | options)


# It comes first: a server's first grammar must not decide for the later ones.
def test_a_structured_answer_that_stops_fits_its_grammar(server):
    schemas = [
        {"type": "integer", "multipleOf": 5, "minimum": 0, "maximum": 50},
        {"type": "array", "items": {"enum": ["é", 'a"b']}, "minItems": 1, "maxItems": 1},
        {"type": "boolean"},
    ]
    grammars = [{"json": schema} for schema in schemas]
    grammars += [{"choice": each} for each in (["a\nb", "a\tb"], ["鼹🙂"], ['"\\', "\\n"])]
    grammars += [{"regex": each} for each in (r"[é-ï]{3}", r".{12}")]
    requests = [Request(PLANET, {"structured_outputs": x, "max_tokens": 14}) for x in grammars]
    answers = [ask(server.http, requests[0]), *ask_all(server.http, requests[1:])]

    def fault(grammar, answer):
        if answer.finish != "stop":
            return answer.error
        if "json" in grammar:
            fits = jsonschema.Draft202012Validator(grammar["json"]).is_valid(
                json.loads(answer.text)
            )
        else:
            pattern = grammar.get("regex") or "|".join(map(re.escape, grammar["choice"]))
            fits = re.fullmatch(pattern, answer.text, re.DOTALL)
        return None if fits else f"text {answer.text!r}"

    assert_no_faults(requests, map(fault, grammars, answers))
    assert sum(answer.finish == "stop" for answer in answers) > len(answers) / 2


def test_an_answer_that_fails_its_schema_is_refused(server):
    """No grammar enforces `not`."""
    schemas = [{"enum": [7], "not": {"const": value}} for value in (7, 8)]
    forms = [{"stream": False}, {"stream": True}]
    requests = [
        Request(PLANET, {"structured_outputs": {"json": schema}, "max_tokens": 8} | form)
        for schema, form in itertools.product(schemas, forms)
    ]
    whole, streamed, *served = ask_all(server.http, requests)
    assert whole.error.startswith("400")
    assert all("fails `not`" in answer.error for answer in (whole, streamed))
    assert [(answer.text, answer.finish) for answer in served] == [("7", "stop")] * 2


def test_a_bad_word_does_not_appear(server):
    """The words take more, fewer and as many tokens after a space."""
    words = {
        PLANET: "Jupiter",
        "The capital of France is": "Paris",
        "Romeo and Juliet is a play by William": "Shakespeare",
    }
    words["Monday, Tuesday,"] = "Wednesday"
    plain = [Request(prompt, {"max_tokens": 4}) for prompt in words]
    banning = [replace(x, options=x.options | {"bad_words": [words[x.prompt]]}) for x in plain]

    def fault(request, answer):
        is_right = (words[request.prompt] in answer.text) != ("bad_words" in request.options)
        return answer.error or (None if is_right else f"text {answer.text!r}")

    requests = plain + banning
    assert_no_faults(requests, map(fault, requests, ask_all(server.http, requests)))


def test_a_stop_string_cuts_the_text_inside_a_token_or_after_a_split_character(server):
    """The same request with no stop string is the reference."""
    said = {x: ask(server.http, Request(x, {"max_tokens": 8})).text for x in PROMPTS[1:3]}
    requests = [
        Request(prompt, {"max_tokens": 8, "stop": [text[at : at + 2]], "stream": stream})
        for (prompt, text), at, stream in itertools.product(said.items(), (0, 1), (False, True))
    ]

    def fault(request, answer):
        (stop,) = request.options["stop"]
        right = said[request.prompt].partition(stop)[0], stop
        return None if (answer.text, answer.stop) == right else f"answer {answer}, not {right}"

    assert_no_faults(requests, map(fault, requests, ask_all(server.http, requests)))


def test_the_logprobs_tokens_spell_the_text(server):
    options = {"logprobs": 3, "echo": True, "max_tokens": 3}
    requests = [Request(x, options | {"stream": s}) for x in PROMPTS[2:] for s in (False, True)]

    def fault(answer):
        spells = "".join(answer.tokens) == answer.text.rstrip("\ufffd")
        return answer.error or (None if spells else f"tokens {answer.tokens}, for {answer.text!r}")

    assert_no_faults(requests, map(fault, ask_all(server.http, requests)))


def test_disturbed_answers_are_the_forward_passes(server, unlike_the_forward_pass):
    requests = [_scored(prompt, stream=True) for prompt in PROMPTS]
    # Once each, since each costs a prefill.
    turns = [disturbances.cache_reset, disturbances.pause_and_reset]
    answers = ask_all(server.http, requests, lambda: turns and turns.pop()(server))
    assert_no_faults(requests, map(unlike_the_forward_pass, answers))


def test_answers_up_to_the_models_length_are_the_forward_passes(
    server, tokenizer, unlike_the_forward_pass
):
    ids = tokenizer.encode(" one two three four" * LENGTH)
    requests = [_scored(tokenizer.decode(ids[: LENGTH - x]), max_tokens=x) for x in (5, 6, 7)]
    requests.append(_scored(PLANET, chat=True))
    assert_no_faults(requests, map(unlike_the_forward_pass, ask_all(server.http, requests)))
