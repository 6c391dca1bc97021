"""Logprobs agree with each other, with those of a prompt, and with the stated mode."""

import math

from ascend_patches.remote.messages import Answer, Request, Row, Tokens, request
from ascend_patches.remote.survey import Survey, are_logprobs, mass
from ascend_patches.remote.trials import Fault, Round, Trial, play

_COOL = 0.25  # a temperature that stretches a row's gaps fourfold
_SAME = 1e-3


def _shown(row: Row) -> str:
    return str({token: round(value, 2) for token, value in list(row.items())[:6]})


def _unlike(survey: Survey, row: Row, plain: Row, count: int) -> bool:
    """The row must hold the best `count` tokens, and each token its plain value."""
    values = list(plain.values())
    bar = values[min(count, len(values) - 1)] + survey.margin
    return any(value > bar and token not in row for token, value in plain.items()) or not all(
        abs(value - plain.get(token, min(value, values[-1]))) <= _margin(survey, values[0] - value)
        for token, value in row.items()
    )


def _margin(survey: Survey, depth: float) -> float:
    """The noise was measured on good tokens. That of an unlikely one is larger."""
    return survey.margin * max(1, depth / 4)


def _judge_form(survey: Survey, asked: Request, answers: list[Answer]) -> Fault | None:
    """All that needs no second request."""
    answer, count = answers[0], asked.options["logprobs"]
    if not len(answer.tokens) == len(answer.rows) == len(answer.logprobs):
        return Fault(asked, f"{len(answer.tokens)} rows of logprobs", str(len(answer.rows)))
    ids = asked.options.get("logprob_token_ids")
    for place, (token, row) in enumerate(zip(answer.tokens, answer.rows, strict=True)):
        value, got = answer.logprobs[place], _shown(row)
        if not abs(row.get(token, math.nan) - value) < _SAME:
            return Fault(asked, f"token {token} with {value:.2f} at index {place}", got)
        if ids and set(row) != {token, *ids}:
            return Fault(asked, f"the logprobs of {sorted({token, *ids})} at index {place}", got)
        if not ids and not count <= len(row) <= count + 1:
            return Fault(asked, f"the best {count} logprobs at index {place}", got)
        if not asked.options.get("temperature") and max(row.values()) > value + _SAME:
            return Fault(asked, f"the greedy token, {token}, to be the best at index {place}", got)
    return None


def judge(survey: Survey, asked: Request, answers: list[Answer]) -> Fault | None:
    if fault := _judge_form(survey, asked, answers):
        return fault
    answer = answers[0]
    count = 0 if "logprob_token_ids" in asked.options else asked.options["logprobs"]
    for place, plain in enumerate(survey.rows(answer.histories)):
        if _unlike(survey, answer.rows[place], plain, count):
            expected = f"{_shown(plain)} at index {place}, as in an answer of one token"
            return Fault(asked, expected, _shown(answer.rows[place]), answer.histories[place])
    return None


def _top_trials(survey: Survey) -> list[Trial]:
    pairs = zip(survey.some_paths(), (5, 2, 0, 3), strict=False)
    return [Trial(request(path.prompt, 6, logprobs=count), judge, bool) for path, count in pairs]


def values(survey: Survey) -> Round:
    return play(survey, _top_trials(survey))


def chosen(survey: Survey) -> Round:
    """Beside requests for the best tokens, which must keep theirs."""
    trials = []
    for path in survey.some_paths()[:3]:
        ids = survey.rng.sample(list(survey.rows([path.prompt])[0])[2:], 2)
        asked = request(path.prompt, 5, logprobs=len(ids), logprob_token_ids=ids)
        trials.append(Trial(asked, judge, bool))
    return play(survey, trials + [Trial(each.request, judge) for each in _top_trials(survey)])


def _modes(survey: Survey, row: Row, plain: Row) -> list[str]:
    """The modes that can give this row at the cool temperature."""
    kind = "logprobs" if survey.has_logprobs else "logits"
    warmed = {token: value * _COOL for token, value in row.items()}
    if survey.has_logprobs:
        # The cool row has a sum of its own, so only its gaps can be compared.
        shift = max(plain.values()) - max(warmed.values())
        warmed = {token: value + shift for token, value in warmed.items()}
    is_processed = not _unlike(survey, warmed, plain, 2) and (kind == "logits" or mass(row) < 1.02)
    return [f"raw_{kind}"] * (not _unlike(survey, row, plain, 2)) + [
        f"processed_{kind}"
    ] * is_processed


def mode(survey: Survey) -> Round:
    def modes_of(answer: Answer) -> list[tuple[Tokens, Row, list[str]]]:
        rows = zip(answer.histories, answer.rows, survey.rows(answer.histories), strict=True)
        return [(history, row, _modes(survey, row, plain)) for history, row, plain in rows]

    def judge_mode(survey: Survey, asked: Request, answers: list[Answer]) -> Fault | None:
        if fault := _judge_form(survey, asked, answers):
            return fault
        for history, row, modes in modes_of(answers[0]):
            wanted = survey.stated_mode or survey.seen_mode
            if not modes or (wanted and wanted not in modes):
                got = f"{' or '.join(modes) or 'values that fit no mode'}: {_shown(row)}"
                return Fault(asked, wanted or "one of the four modes", got, history)
            if len(modes) == 1:
                survey.seen_mode = modes[0]
        return None

    def shows(answers: list[Answer]) -> bool:
        return any(len(modes) == 1 for _, _, modes in modes_of(answers[0]))

    paths = survey.some_paths()[:3]
    requests = [request(path.prompt, 4, logprobs=4, temperature=_COOL) for path in paths]
    return play(survey, [Trial(each, judge_mode, shows) for each in requests])


def _judge_prompt(survey: Survey, asked: Request, answers: list[Answer]) -> Fault | None:
    answer, count = answers[0], asked.options["prompt_logprobs"]
    prompt, rows = answer.prompt, answer.prompt_rows
    if len(rows) != len(prompt) - 1:
        return Fault(asked, f"{len(prompt) - 1} rows of prompt logprobs", str(len(rows)))
    kind = "logprobs" if are_logprobs(rows) else "logits"
    if survey.stated_mode and not survey.stated_mode.endswith(kind):
        return Fault(asked, survey.stated_mode, f"{kind}: {_shown(rows[-1])}")
    histories = [prompt[:length] for length in range(1, len(prompt))]
    for place, plain in enumerate(survey.rows(histories)):
        row, ranks, token = rows[place], answer.prompt_ranks[place], prompt[place + 1]
        where = f"at the prompt's index {place + 1}"
        if token not in row or _unlike(survey, row, plain, count):
            expected = f"token {token} and {_shown(plain)} {where}"
            return Fault(asked, expected, _shown(row), histories[place])
        is_ordered = all(ranks[a] <= ranks[b] for a in row for b in row if row[a] > row[b])
        if not is_ordered or min(ranks.values()) < 1 or ranks[next(iter(row))] > _ties(row, count):
            return Fault(asked, f"ranks from 1 in the order of {_shown(row)} {where}", str(ranks))
    return None


def _ties(row: Row, count: int) -> float:
    """The worst rank that the best token may have: vLLM counts all that tie with it."""
    ties = sum(value == max(row.values()) for value in row.values())
    return ties if ties < count else math.inf


def of_prompt(survey: Survey) -> Round:
    pairs = zip(survey.some_paths(), (4, 2, 3), strict=False)
    requests = [request(path.prompt + path.tokens[:5], 1, prompt_logprobs=k) for path, k in pairs]
    return play(survey, [Trial(each, _judge_prompt, bool) for each in requests])
