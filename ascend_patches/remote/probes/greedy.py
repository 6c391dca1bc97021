"""Options that change which token is best. The server's own logprobs say which it must be."""

from collections.abc import Callable
from typing import Any

from ascend_patches.remote.messages import Answer, Request, Row, Tokens, request
from ascend_patches.remote.survey import LENGTH, Survey, Untold
from ascend_patches.remote.trials import Fault, Round, Trial, play

# It takes a seen token's logit to 0 or below. Logprobs do not show how far down that is, so it
# counts only as `_LEAST_DROP`: a model's best logits are positive, or else all are negative.
_REPETITION, _LEAST_DROP = 1000, 4
_REQUESTS, _WITH_DRAFTS = 4, 20

Options = dict[str, Any]


def judge(survey: Survey, asked: Request, answers: list[Answer]) -> Fault | None:
    answer = answers[0]
    for place, row in enumerate(survey.rows(answer.histories)):
        if expected := _better(survey, asked.options, answer, place, row):
            got = f"the tokens {list(answer.tokens)}"
            return Fault(asked, f"{expected} at index {place}", got, answer.histories[place])
    return None


def _better(survey: Survey, options: Options, answer: Answer, place: int, row: Row) -> str | None:
    """What should stand at this place, if its token cannot be the best."""
    said, token = answer.tokens[:place], answer.tokens[place]
    is_held = place < options.get("min_tokens", 0)
    seen = {*answer.prompt, *said} if "repetition_penalty" in options else set()

    def is_banned(token: int) -> bool:
        is_allowed = token in options.get("allowed_token_ids", [token])
        return not is_allowed or (is_held and token in options.get("stop_token_ids", ()))

    def score(token: int) -> float:
        return (
            row.get(token, min(row.values()))
            + options.get("logit_bias", {}).get(token, 0)
            - options.get("presence_penalty", 0) * (token in said)
            - options.get("frequency_penalty", 0) * said.count(token)
            - _LEAST_DROP * (token in seen)
        )

    # min_tokens also bans the model's end tokens, and nobody has told us which they are.
    rivals = [t for t in row if t not in seen and (not is_held or t in survey.ordinary)]
    best = max((each for each in rivals if not is_banned(each)), key=score, default=None)
    if is_banned(token):
        return f"any token but {token}"
    if best is not None and score(best) - score(token) > survey.margin:
        return f"token {best}, which leads by {score(best) - score(token):.1f} or more,"
    return None


def plain_trials(survey: Survey, count: int) -> list[Trial]:
    """Of several lengths, so that they leave a batch at different steps."""
    rng = survey.rng
    prompts = (path.prompt for path in rng.choices(survey.some_paths(), k=count))
    return [Trial(request(prompt, rng.randint(2, LENGTH)), judge) for prompt in prompts]


def no_option(survey: Survey) -> Round:
    trials = [Trial(request(path.prompt, LENGTH), judge, bool) for path in survey.paths]
    survey.rows(survey.histories)
    return play(survey, trials)


def _bias(survey: Survey, path: Answer, place: int) -> Options:
    """Just enough to change the order, and beside it just too little."""
    (best, top), *others = list(survey.rows([path.histories[place]])[0].items())[:5]
    (raised, high), (left, low) = survey.rng.sample(others, 2)
    step = 2 * survey.margin
    if survey.rng.random() < 0.5:
        bias = {best: high - top - step}
    else:
        bias = {raised: top - high + step, left: top - low - step}
    return {"logit_bias": {t: round(min(max(value, -100), 100), 2) for t, value in bias.items()}}


def _allowed(survey: Survey, path: Answer, place: int) -> Options:
    rivals = list(survey.rows([path.histories[place]])[0])[:5]
    return {"allowed_token_ids": sorted({*path.tokens[:place], *rivals} - {path.tokens[place]})}


def _min_tokens(survey: Survey, path: Answer, place: int) -> Options:
    return {"min_tokens": place + 1, "stop_token_ids": [path.tokens[place]]}


def _penalty(name: str) -> Callable[[Survey, Answer, int], Options]:
    return lambda survey, *_: {name: survey.rng.choice([2, 2, 1.4, 0.8, -0.8, -1.4, -2])}


OPTIONS: dict[str, Callable[[Survey, Answer, int], Options]] = {
    "logit_bias": _bias,
    "allowed_token_ids": _allowed,
    "min_tokens": _min_tokens,
    "presence_penalty": _penalty("presence_penalty"),
    "frequency_penalty": _penalty("frequency_penalty"),
    "repetition_penalty": lambda *_: {"repetition_penalty": _REPETITION},
}
# A bias or a ban could leave only negative logits beside a seen token's positive one.
_MIXED = [name for name in OPTIONS if name != "repetition_penalty"]


def _telling(survey: Survey, option: str) -> list[Request]:
    """Requests that must leave a plain answer, at as many different places as can be found."""
    count = _REQUESTS
    if option.endswith("penalty") and survey.api.traffic.has_draft_tokens():
        # A penalty that leaves out a step's draft tokens shows only where all of them stand.
        count = _WITH_DRAFTS
        survey.widen(count)
    found: dict[tuple[int, Tokens], Request] = {}
    for path in survey.some_paths():
        for place in range(len(path.tokens) - 1):
            options = OPTIONS[option](survey, path, place)
            fault = judge(survey, request(path.prompt, LENGTH, **options), [path])
            if fault and fault.history and fault.history not in survey.doubted:
                first = len(fault.history) - len(path.prompt)
                # A penalty goes on acting as the answer grows.
                length = LENGTH if option.endswith("penalty") else min(first + 3, LENGTH)
                length = max(length, options.get("min_tokens", 0))
                found[first, path.prompt] = request(path.prompt, length, **options)
    keys = survey.rng.sample(list(found), len(found))
    places = [first for first, _ in keys]
    order = sorted(range(len(keys)), key=lambda at: places[:at].count(places[at]))
    return [found[keys[at]] for at in order[:count]]


def _trial(survey: Survey, option: str, asked: Request) -> Trial:
    """The option has acted if the answer would be wrong for a request that lacks it."""
    return Trial(asked, judge, lambda answers: bool(judge(survey, asked.without(option), answers)))


def one_option(option: str) -> Callable[[Survey], Round]:
    def probe(survey: Survey) -> Round:
        trials = [_trial(survey, option, each) for each in _telling(survey, option)]
        if option == "min_tokens":
            trials += _just_long_enough(survey)
        # A mask strays when its request moves into the row of one that has ended.
        is_mask = option == "allowed_token_ids"
        trials = trials * (5 if is_mask else 1) + plain_trials(survey, 20 if is_mask else 2)
        return play(survey, survey.rng.sample(trials, len(trials)))

    return probe


def _just_long_enough(survey: Survey) -> list[Trial]:
    """A stop token that comes just in time. One of these places follows a step's draft tokens."""
    trials = []
    for place in range(1, 7):
        paths = [p for p in survey.some_paths() if p.tokens.index(p.tokens[place]) == place]
        for path in [each for each in paths if each.histories[place] not in survey.doubted][:2]:
            options: Options = {"min_tokens": place, "stop_token_ids": [path.tokens[place]]}
            trials.append(Trial(request(path.prompt, place + 2, **options), judge))
    return trials


def mixes(survey: Survey) -> Round:
    options, trials = [name for name in _MIXED if name in survey.right], []
    if len(options) < 2:
        raise Untold("fewer than two of the options that it mixes were found right")
    for option, path in zip(options, survey.some_paths(), strict=False):
        # Each option is set so that it changes the answer which another option gives.
        other = survey.rng.choice([each for each in options if each != option])
        mix = OPTIONS[other](survey, path, min(4, len(path.tokens) - 1))
        base = survey.plain(request(path.prompt, 5, **mix))[0]
        mix |= OPTIONS[option](survey, base, len(base.tokens) // 2)
        trials.append(_trial(survey, option, request(path.prompt, 6, **mix)))
    return play(survey, trials)
