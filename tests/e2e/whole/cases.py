"""Requests for the tiny model. Each kind sweeps its edge, and a seed picks all the rest."""

import contextlib
import itertools
import random

from ascend_patches_testbed.tiny_model import END_THINK, RING, STATES, THINK, text

from tests.e2e.engines import BLOCK_SIZE, MAX_MODEL_LEN
from tests.e2e.options import OPTIONS, habit_after
from tests.e2e.requests import Request
from tests.e2e.whole.expected import UndefinedError, expected
from tests.e2e.whole.servers import DRAFT_TOKENS

_TWO_STEPS = 2 * (DRAFT_TOKENS + 1)  # the tokens that async scheduling may have in flight
_STEERING = ("presence_penalty", "frequency_penalty", "repetition_penalty", "bad_words")
_STEERING += ("allowed_token_ids", "logit_bias", "thinking_token_budget")
_ENDING = ("min_tokens", "stop_token_ids", "ignore_eos", "stop", "structured_outputs")


def generate(kind, setup):
    """The kind's requests that have one right answer, each on a route and in a form by chance."""
    rng, requests = random.Random(f"{kind.__name__} {setup.name}"), []
    for prompt, options in kind(rng, setup):
        request = Request(text(*prompt), _form(rng, setup) | options)
        with contextlib.suppress(UndefinedError):
            expected(request, setup.reasoning)
            requests.append(request)
    rng.shuffle(requests)
    return requests[: setup.most_requests]


def _form(rng, setup):
    form = {name: rng.random() < 0.5 for name in ("chat", "stream", "return_token_ids")}
    if rng.random() < 0.7:
        form["logprobs"] = rng.choice([0, 1, 3])
    if not form["chat"] and not form["return_token_ids"]:
        form["echo"] = rng.random() < 0.4
    if "priority" in setup.arguments:
        form["priority"] = rng.randrange(3)
    return form


def _prompt(rng, length, last=None):
    """It goes around a ring, so that an n-gram drafter has something to offer."""
    last = rng.randrange(STATES) if last is None else last
    lap = [last - last % RING + (last - back) % RING for back in range(length)][::-1]
    return [rng.randrange(STATES, THINK), *lap[1:]] if length > 1 else lap


def _mixed(rng, setup, names, length):
    offered = [each for each in OPTIONS if each.name in names and setup.offers(each.name)]
    chosen = rng.sample(offered, rng.randint(0, 3))
    prompt = _prompt(rng, length)
    prompt += max((each.prompt_end(rng) for each in chosen), key=sum, default=[])
    options = {}
    for option in chosen:
        options |= option.values(rng, prompt, habit_after(prompt))
    if "structured_outputs" in options:
        options["ignore_eos"] = False  # see `grammars`
    return prompt, options


def near_max_tokens(rng, setup):
    # EAGLE guesses all of the first ring, and errs in the second. The others lead to an end token.
    for last, count in itertools.product((16, 8, 12, 42), range(1, _TWO_STEPS + 2)):
        yield _prompt(rng, 6, last), {"max_tokens": count, "min_tokens": rng.choice([0, count])}
    for chat, stream in itertools.product((False, True), repeat=2):
        options = {"max_tokens": None, "chat": chat, "stream": stream, "echo": False}
        yield _prompt(rng, MAX_MODEL_LEN - 20, 8), options | ({"logprobs": None} if chat else {})


def near_max_model_len(rng, setup):
    for last, room in itertools.product((16, 8, 9, 10, 11), range(1, _TWO_STEPS + 2)):
        yield _prompt(rng, MAX_MODEL_LEN - room, last), {"max_tokens": room}


def stop_strings(rng, setup):
    """Pieces of the model's own text, which start and end anywhere in a token, in each order."""
    for _ in range(14):
        prompt = _prompt(rng, 6)
        said = text(*habit_after(prompt, 6))
        starts = rng.sample(range(14), rng.randint(1, 3))
        stops = [said[start : start + rng.randint(2, 9)] for start in starts]
        options = {"max_tokens": rng.randint(3, 8), "min_tokens": rng.choice([0, 0, 1, 2, 3])}
        for order in itertools.permutations(stops):
            keep = rng.random() < 0.3
            yield prompt, options | {"stop": list(order), "include_stop_str_in_output": keep}
    for stop in ("never", "3</", "</think>", "nk>w", "think>w039w036") if setup.reasoning else ():
        form = {"chat": True, "stream": True, "echo": False}
        yield _prompt(rng, 6, 0), form | {"max_tokens": 8, "stop": [stop]}


def mixes(rng, setup):
    for _ in range(60):
        prompt, options = _mixed(rng, setup, _STEERING + _ENDING, rng.randint(1, 7))
        yield prompt, options | {"max_tokens": rng.randint(6, 12)}


def long_answers(rng, setup):
    """Each grows into a second block of the cache, which has too few for all."""
    for _ in range(16):
        prompt, options = _mixed(rng, setup, _STEERING, BLOCK_SIZE - rng.randint(8, 14))
        yield prompt, options | {"max_tokens": 32, "ignore_eos": True, "stream": True}


def grammars(setup):
    """Each regex, and a request in which the model or an option would end it too soon."""
    rng = random.Random(setup.name)
    patterns = [r"(w\d{3}){5}", r"(w009w010w008){3}", r"w0[0-4]\d(w04[0-3]){3}w500"]
    hazards = [{}, {"stop_token_ids": [11]}, {"ignore_eos": True}, {"min_tokens": 12}]
    cases = list(itertools.product(patterns, hazards, (8, 12, 42)))
    for pattern, options, last in rng.sample(cases, len(cases))[: setup.most_requests]:
        options = options | {"max_tokens": 14, "structured_outputs": {"regex": pattern}}
        prompt = text(END_THINK, *_prompt(rng, 5, last))
        yield pattern, Request(prompt, options | {"stream": rng.random() < 0.5})


INVALID = [
    Request(text(8), {"max_tokens": 4, **options})
    for options in (
        {"structured_outputs": {"grammar": 'root ::= "w009"\nroot ::= "w010"'}},
        {"structured_outputs": {"regex": "(w009"}},
        {"structured_outputs": {"choice": []}},
        {"min_tokens": 2, "stop_token_ids": [99999]},
        {"allowed_token_ids": [99999]},
        {"allowed_token_ids": []},
        {"logprobs": 99999},
        {"min_tokens": 5},
        {"stop": [""]},
        {"top_p": 2},
    )
] + [Request(text(8) * (MAX_MODEL_LEN + 1), {"max_tokens": 1})]
