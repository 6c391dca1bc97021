"""Options that shape random draws. The draws stay in the computed set, and their counts fit."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ascend_patches.remote.chances import Draw
from ascend_patches.remote.messages import Answer, Request, Row, Tokens, request
from ascend_patches.remote.survey import Survey, Untold
from ascend_patches.remote.trials import Fault, Round, Trial, play, unjudged

DRAWS, _WITH_DRAFTS = 32, 384
RARE = 1e-6  # a count fails if its chance is below this
_UNLIKELY = 3e-3  # an option has acted if the counts would have no more chance without it
JUDGED_ROWS = 8  # of one request: those that most of its answers went through
_SHORT = 5  # each draw computes its prompt again
_FIRST = "as the first token"
_SHARES = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)

Options = dict[str, Any]


def _draw(survey: Survey, row: Row, options: Options) -> Draw:
    return Draw(row, {"temperature": 1} | options, survey.margin, survey.has_logprobs)


def judge(
    survey: Survey, asked: Request, answers: list[Answer], rare: float = RARE
) -> Fault | None:
    drawn: dict[Tokens, list[int]] = defaultdict(list)
    for answer in answers:
        for history, token in zip(answer.histories, answer.tokens, strict=True):
            drawn[history].append(token)
    histories = sorted(drawn, key=lambda each: -len(drawn[each]))[:JUDGED_ROWS]
    prompt, excess = answers[0].prompt, 0.0
    for history, row in zip(histories, survey.rows(histories), strict=True):
        draw, said = _draw(survey, row, asked.options), list(history[len(prompt) :])
        if misfit := draw.misfit(drawn[history], rare):
            where = f"after {said}" if said else _FIRST
            return Fault(asked, f"{misfit[0]} {where}", misfit[1], history)
        # Draft tokens that are accepted too readily show only in the sum of the later rows.
        excess += draw.excess(drawn[history]) if said else 0
    if rare and excess > -math.log(rare):
        expected = "after the first token, the best token as often as its logprob says"
        return Fault(asked, expected, "the best token much more often", prompt)
    return None


def _trial(survey: Survey, option: str, asked: Request) -> Trial:
    if option in ("top_p", "min_p") and survey.first_draws_misfit:
        return Trial(asked, unjudged)  # their sets move with the temperature
    lacking = asked.without(option)
    # Where plain draws do not fit, a filter is to blame only for a token outside its set.
    rare = RARE if option == "temperature" or "temperature" in survey.right else 0
    return Trial(
        asked,
        partial(judge, rare=rare),
        lambda answers: bool(judge(survey, lacking, answers, _UNLIKELY)),
    )


def _best(
    survey: Survey, choices: list[Options], worth: Callable[[Row, Options], float]
) -> Iterator[tuple[Tokens, Options]]:
    """Short prompts, each with the choice that is worth most on it. Good ones tend to be first."""
    short = [each for each in survey.histories if len(each) <= _SHORT]
    short = [each for each in short if each not in survey.doubted]
    rated = []
    for history, row in zip(short, survey.rows(short), strict=True):
        value, at = max((worth(row, choice), at) for at, choice in enumerate(choices))
        if value > 0:
            rated.append((value * survey.rng.uniform(0.7, 1), history, at))
    return ((history, choices[at]) for _, history, at in sorted(rated, reverse=True))


def open_prompt(survey: Survey) -> Tokens:
    """One whose best token is drawn at most three times in five."""

    def openness(row: Row, options: Options) -> float:
        return 0.6 - _draw(survey, row, options).share_of_best(1)[1]

    for history, _ in _best(survey, [{}], openness):
        return history
    raise Untold("the model is too sure of each token that was tried")


def temperature(survey: Survey) -> Round:
    def gain(row: Row, options: Options) -> float:
        cooled, plain = _draw(survey, row, options), _draw(survey, row, {})
        return max(cooled.share_of_best(k)[0] - plain.share_of_best(k)[1] for k in (1, 2, 4))

    def evenness(row: Row, options: Options) -> float:
        least, most = _draw(survey, row, options).share_of_best(1)
        return min(least, 1 - most)

    trials, draws = [], DRAWS * 3 // 2
    plans = [(0.2, gain, 2, draws), (0.6, evenness, 3, draws), (1, evenness, 2, draws)]
    if survey.api.traffic.has_draft_tokens():
        # Twice, since the drafter may guess badly after one prompt.
        plans[-1:] = [(1, evenness, 5, _WITH_DRAFTS)] * 2
    for value, worth, length, times in plans:
        for history, options in _best(survey, [{"temperature": value}], worth):
            asked = request(history, length, times, **options)
            trials.append(_trial(survey, "temperature", asked))
            break
    before = survey.api.traffic.watermarked_answers()
    played = play(survey, trials)
    survey.first_draws_misfit |= any(fault.expected.endswith(_FIRST) for fault in played.faults)
    if survey.api.traffic.watermarked_answers() > before:
        raise Untold("the server forces its watermark on each request, and that steers the draws")
    return played


def filtered(*names: str) -> Callable[[Survey], Round]:
    def probe(survey: Survey) -> Round:
        choices: list[Options] = [{"temperature": 1}]
        if names == ("top_p",) and not survey.has_logprobs:
            choices[0]["top_k"] = survey.width // 2  # logits do not show the whole that p is of
        for name in names:
            values = (2, 3, 4) if name == "top_k" else _SHARES
            choices = [choice | {name: value} for choice in choices for value in values]

        def sharpness(row: Row, options: Options) -> float:
            """How often the first token past the cut would come, were the cut one token late."""
            draw = _draw(survey, row, options)
            for name in names:
                lacking = {k: v for k, v in options.items() if k != name}
                if Draw(row, lacking, 0, survey.has_logprobs).sure <= draw.possible:
                    return 0
            weights = draw.weights[: draw.possible + 1]
            is_clean = draw.sure == draw.possible > 1  # then a cut that is too early shows too
            return weights[-1] / sum(weights) * (1 if is_clean else 0.3)

        best = zip(_best(survey, choices, sharpness), (3, 2), strict=False)
        draws = DRAWS * len(names)  # a second filter takes little from what the first has left
        requests = [request(history, length, draws, **each) for (history, each), length in best]
        return play(survey, [_trial(survey, names[-1], each) for each in requests])

    return probe


def _judge_apart(survey: Survey, asked: Request, answers: list[Answer]) -> Fault | None:
    if len({answer.tokens for answer in answers}) == 1:
        return Fault(asked, "answers that differ", f"{list(answers[0].tokens)} in each")
    return judge(survey, asked, answers)


def n(survey: Survey) -> Round:
    asked = request(open_prompt(survey), 2, n=DRAWS, temperature=1)
    return play(survey, [Trial(asked, _judge_apart, bool)])


def watermarking(survey: Survey) -> Round:
    """With no watermark on the server, the option must leave the draws alone."""
    asked = request(open_prompt(survey), 1, DRAWS, temperature=1, watermarking=True)
    played = play(survey, [Trial(asked, _judge_apart, bool)])
    if played.faults:
        raise Untold("the server steers its draws, and only the watermark's key can show how well")
    return played
