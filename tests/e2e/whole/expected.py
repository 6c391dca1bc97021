"""The tiny model's whole greedy answer, from the reference, one token at a time.

It knows nothing of draft tokens, streams, schedulers, other requests or releases. So an answer
that equals it is the same under all of them.
"""

import itertools
import re
from dataclasses import asdict

import numpy as np
import pytest
from ascend_patches_testbed.tiny_model import EOS, logits_after, text

from tests.e2e import reference
from tests.e2e.engines import MAX_MODEL_LEN
from tests.e2e.judge import TOLERANCE
from tests.e2e.requests import Request
from tests.e2e.whole.client import Answer

SECOND_END = 41  # `generation_config.json` names it beside EOS, as chat models do
_IDS = {text(token): token for token in range(EOS + 1)}


class UndefinedError(Exception):
    """The options leave no token, or two that tie."""


def expected(request, reasoning):
    prompt = [_IDS[word] for word in re.findall(r"w\d{3}|<[^>]+>", request.prompt)]
    options = {"temperature": 0, **request.options}
    asked_stops = options.get("stop_token_ids", [])
    ends = [EOS, SECOND_END, *asked_stops]
    stops = asked_stops if options.get("ignore_eos") else ends
    room = MAX_MODEL_LEN - len(prompt)
    limit = min(options["max_tokens"] or (room if options.get("chat") else 16), room)
    request = Request(prompt, options | {"stop_token_ids": ends})

    answer, output, rows = Answer(), [], []
    while not answer.finish:
        token, raw = _next_token(request, output, reasoning)
        output.append(token)
        rows.append(raw)
        if token in stops:
            is_eos = token == EOS and not options.get("ignore_eos")
            answer.finish, answer.stop = "stop", None if is_eos else token
        elif len(output) == limit:
            answer.finish = "length"
        if token != EOS and (token not in stops or options.get("include_stop_str_in_output")):
            may_stop = len(output) > options.get("min_tokens", 0)
            _say(answer, text(token), options if may_stop else {})

    answer.ids, answer.usage = output, (len(prompt), len(output))
    if options.get("echo"):
        answer.text = text(*prompt) + answer.text
        output, rows = prompt + output, [None, *map(logits_after, prompt[:-1]), *rows]
    if "logprobs" in options:
        _add_logprobs(answer, output, rows, options["logprobs"] or 0, options.get("chat"))
    return answer


def difference(request, got, reasoning):
    """How `got` differs from the right answer, or None."""
    if got.error:
        return got.error
    want, got = asdict(expected(request, reasoning)), asdict(got)
    del want["prompt_ids"]  # a stream with `echo` gives them unasked
    if reasoning and request.options.get("chat"):  # the parser takes tags out, and nothing else
        for answer in (want, got):
            answer["text"] = re.sub("</?think>", "", answer["text"])
    if not request.options.get("return_token_ids"):
        want["ids"] = []
    want["logprobs"] = pytest.approx(want["logprobs"], abs=TOLERANCE)
    want["rivals"] = [pytest.approx(row, abs=TOLERANCE) for row in want["rivals"]]
    wrong = (f"{key} is {got[key]!r}, not {want[key]!r}" for key in want if got[key] != want[key])
    return next(wrong, None)


def _next_token(request, output, reasoning):
    """The token, and the logits that its raw logprobs come from."""
    logits = reference.processed_logits(request, output, reasoning)
    second, best = np.sort(logits)[-2:]
    if not best > second + TOLERANCE:
        raise UndefinedError
    raw, ends = reference.raw_logits(request, output), request.options["stop_token_ids"]
    if allowed := reference.grammar_allows(request, output, reasoning):
        raw = reference.only(raw, ends if allowed == {EOS} else allowed)
        # The reference's grammars know of no end token but EOS.
        if (allowed - {EOS}) & set(ends) or (allowed == {EOS} and raw.argmax() != EOS):
            raise UndefinedError
    return int(logits.argmax()), raw


def _say(answer, word, options):
    """The first stop string to be complete ends the text; the list's order breaks a tie."""
    for letter in word:
        answer.text += letter
        for stop in filter(answer.text.endswith, options.get("stop", [])):
            answer.finish, answer.stop = "stop", stop
            if not options.get("include_stop_str_in_output"):
                answer.text = answer.text.removesuffix(stop)
            return


def _add_logprobs(answer, output, rows, count, chat):
    answer.tokens = [text(token) for token in output]
    if not chat:
        answer.offsets = [0, *itertools.accumulate(map(len, answer.tokens[:-1]))]
    for token, logits in zip(output, rows, strict=True):
        if logits is None:
            answer.logprobs.append(None)
            answer.rivals.append({})
            continue
        values = reference.log_softmax(logits)
        # The chosen token comes first, and in a chat it takes one of the places.
        listed = list(dict.fromkeys([token, *np.argsort(-values)[:count].tolist()]))
        listed = listed[:count] if chat else listed
        answer.logprobs.append(float(values[token]))
        answer.rivals.append({text(i): float(values[i]) for i in listed if values[i] > -np.inf})
