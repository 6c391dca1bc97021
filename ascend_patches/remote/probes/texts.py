"""Options that are given as text, or that depend on the model's markers of thinking."""

import json
import re
from collections.abc import Callable
from dataclasses import replace

from ascend_patches.remote.api import Failure
from ascend_patches.remote.messages import CHAT, COMPLETIONS, Answer, Request, Tokens, request
from ascend_patches.remote.probes.greedy import plain_trials
from ascend_patches.remote.survey import LENGTH, Survey, Untold
from ascend_patches.remote.trials import Fault, Round, Trial, play, unjudged

_CLOSING = 24  # tokens, for a phrase that the server may put before the end of thinking


def _find(part: Tokens, whole: Tokens) -> int | None:
    return next((at for at in range(len(whole)) if whole[at : at + len(part)] == part), None)


def bad_words(survey: Survey) -> Round:
    """Words of one token and of two, from the model's own answers."""
    paths = survey.some_paths()[:6]
    requests = [request(path.prompt, LENGTH) for path in paths]
    if not survey.api.offers("bad_words"):
        requests = [Request((path.text,), LENGTH, route=CHAT) for path in paths[:2]]
        paths = [survey.plain(each)[0] for each in requests]
    trials: list[Trial] = []
    for asked, path in zip(requests, paths, strict=True):
        pieces = survey.pieces(path)
        spans = [(at, at + size) for size in (2, 1) for at in range(1, len(pieces) - size + 1)]
        words = {}
        for start, end in survey.rng.sample(spans, len(spans)):
            text, tokens = "".join(pieces[start:end]), path.tokens[start:end]
            word = text.removeprefix(" ")
            # vLLM bans a word's own tokens, and no other way to spell it.
            is_new = len(tokens) not in words and word and word == word.strip()
            if is_new and survey.api.tokenize(text) == tokens:
                words[len(tokens)] = _ban(replace(asked, max_tokens=end + 2), word, tokens, path)
        trials += words.values()
    return play(survey, trials)


def _ban(asked: Request, word: str, tokens: Tokens, path: Answer) -> Trial:
    lead = path.tokens[: (_find(tokens, path.tokens) or 0) + len(tokens) - 1]

    def judge(survey: Survey, asked: Request, answers: list[Answer]) -> Fault | None:
        if _find(tokens, answers[0].tokens) is None:
            return None
        return Fault(asked, f"no {word!r}, which is {list(tokens)}", str(list(answers[0].tokens)))

    def shows(answers: list[Answer]) -> bool:
        return answers[0].tokens[: len(lead)] == lead

    return Trial(replace(asked, options={"bad_words": [word]}), judge, shows)


def _marker(survey: Survey, text: str) -> Tokens:
    tokens = survey.api.tokenize(text)
    return tokens if len(tokens) == 1 else ()


def structured_outputs(survey: Survey) -> Round:
    # With a reasoning parser, a grammar holds only once the thinking has ended.
    thought = _marker(survey, "</think>")
    paths = survey.some_paths()
    if not thought:
        chat = survey.api.ask(Request((paths[0].text,), LENGTH, route=CHAT))
        if not isinstance(chat, Failure) and chat[0].has_reasoning:
            raise Untold("a grammar holds after the thinking, and no </think> token ends that")
    words = sorted({w for path in paths for w in re.findall("[A-Za-z0-9]{2,4}", path.text)})
    words = list(filter(survey.api.tokenize, survey.rng.sample(words, min(len(words), 8))))
    if len(words) < 4:
        raise Untold("the model's answers hold too few words to make a grammar of")
    a, b, c, d = words[:4]
    sentences = [a + b, c + d + a]
    forms: list[tuple[dict[str, object], list[str]]] = [
        ({"choice": sentences}, sentences),
        ({"regex": f"{b}({c}|{d})"}, [b + c, b + d]),
        ({"grammar": f'root ::= "{d}" ("{a}" | "{b}")'}, [d + a, d + b]),
    ]
    if survey.api.tokenize('"'):
        forms.append(({"json": {"enum": sentences}}, list(map(json.dumps, sentences))))
    trials = [
        _grammar(request(path.prompt + thought, 16, structured_outputs=form), texts)
        for path, (form, texts) in zip(paths, forms, strict=False)
    ]
    return play(survey, plain_trials(survey, 3) + trials)


def _grammar(asked: Request, sentences: list[str]) -> Trial:
    def judge(survey: Survey, asked: Request, answers: list[Answer]) -> Fault | None:
        # JSON may have white space around it.
        text, is_cut = answers[0].text.strip(), answers[0].finish == "length"
        if any(each.startswith(text) if is_cut else each == text for each in sentences):
            return None
        return Fault(asked, f"one of {sentences}", repr(answers[0].text))

    return Trial(asked, judge, lambda answers: answers[0].finish == "stop")


def thinking_token_budget(survey: Survey) -> Round:
    start, end = _marker(survey, "<think>"), _marker(survey, "</think>")
    route = COMPLETIONS if survey.api.offers("thinking_token_budget") else CHAT

    def asking(path: Answer, budget: int) -> Request:
        prompt = path.prompt + start if route == COMPLETIONS else path.text
        return Request((prompt,), budget + _CLOSING, {"thinking_token_budget": budget}, route)

    def thought(answer: Answer) -> Tokens | None:
        """The tokens after the start of thinking, up to its end and with it."""
        tokens = answer.prompt[-3:] + answer.tokens  # a chat's template may have started it
        if not (start and end) or (place := _find(start, tokens)) is None:
            return None
        after = tokens[place + 1 :]
        length = _find(end, after)
        return after if length is None else after[: length + 1]

    first, *others = survey.some_paths()
    outcome = survey.api.ask_all([asking(first, 1)])[0]
    if isinstance(outcome, Failure):
        return play(survey, [Trial(asking(first, 1), unjudged)])
    if (shortest := thought(outcome[0])) is None:
        raise Untold("the model does not think between a <think> and a </think> token")
    closing = shortest[1:] if shortest[1:][-1:] == end else end

    def judge(survey: Survey, asked: Request, answers: list[Answer]) -> Fault | None:
        tokens, budget = thought(answers[0]) or (), asked.options["thinking_token_budget"]
        if tokens[budget:] in ((), end, closing):
            return None
        return Fault(asked, f"{list(end)} after {budget} tokens of thinking", str(list(tokens)))

    def shows(budget: int) -> Callable[[list[Answer]], bool]:
        return lambda answers: (thought(answers[0]) or ())[budget:] == closing

    pairs = zip(others, (2, 3, 5), strict=False)
    return play(survey, [Trial(asking(path, b), judge, shows(b)) for path, b in pairs])
