"""What shows only between requests: seeds, isolation, and requests that may harm the engine."""

from dataclasses import replace
from typing import Any

from ascend_patches.remote.api import Failure
from ascend_patches.remote.chances import chance
from ascend_patches.remote.messages import Answer, Request, request
from ascend_patches.remote.probes import greedy
from ascend_patches.remote.probes.draws import open_prompt
from ascend_patches.remote.survey import Survey, Untold
from ascend_patches.remote.trials import Fault, Round, Trial, play, unjudged

_SEEDS, _ALONE = 28, 3
_HOT = 2  # the highest temperature that every release takes; it shrinks the noise most
_LEAST_FLIPS = 0.03  # the share of seeded tokens that noise may change, on the quietest server
_QUIET = 0.01
_RARE_FLIPS = 1e-4
_NO_TOKEN = 10**7


def seed(survey: Survey) -> Round:
    """Each seed runs twice, in another row and beside others. Noise may change a few tokens."""
    rng, prompt = survey.rng, open_prompt(survey)
    # Some samplers walk along the summed shares, where noise moves most draws from a whole
    # vocabulary. Among four tokens it moves few. The last of a row are about equally likely.
    few = sorted(list(survey.rows([prompt])[0])[-4:])
    options: dict[str, Any] = {"temperature": _HOT, "allowed_token_ids": few, "ignore_eos": True}
    requests = [
        request(prompt, rng.randint(3, 9), seed=number, **options)
        for number in rng.sample(range(2**31), _SEEDS)
    ]
    first = survey.api.ask_all(requests[:_ALONE], 1) + survey.api.ask_all(requests[_ALONE:])
    second = survey.api.ask_all(requests[::-1])[::-1]
    compared, faults, answers = 0, [], set()
    for asked, one, other in zip(requests, first, second, strict=True):
        if isinstance(one, Failure) or isinstance(other, Failure):
            return play(survey, [Trial(asked, unjudged)])
        if not {*one[0].tokens, *other[0].tokens} <= set(few):
            raise Untold("it builds on allowed_token_ids, which the server does not keep to")
        same = [a == b for a, b in zip(one[0].tokens, other[0].tokens, strict=False)]
        compared += same.index(False) + 1 if False in same else len(same)
        answers.add(one[0].tokens[:3])
        if False in same:
            expected = f"{list(one[0].tokens)}, as this seed gave before"
            beside = [each for each in requests if each != asked]
            faults.append(Fault(asked, expected, str(list(other[0].tokens)), beside=beside))
    if len(answers) == 1:
        got = f"{list(answers.pop())} for {_SEEDS} seeds"
        return Round(faults=[Fault(requests[0], "other tokens for another seed", got)])
    # Noise flips a draw about as often as it moves the shares, and `noise` is the worst seen.
    odds = chance(len(faults), compared, 0, min(max(_LEAST_FLIPS, survey.noise / _HOT / 2), 0.9))
    if odds < _RARE_FLIPS:
        got = f"{faults[0].got}; {len(faults)} of {_SEEDS} seeds did not repeat"
        return Round(faults=[replace(faults[0], got=got)])
    trials = [Trial(asked, unjudged) for asked in requests[:2]]
    # A few flips prove nothing. Nor do they pass, on a server that has shown no noise.
    is_noise = survey.noise > _QUIET and odds == 1 and len(faults) <= _SEEDS // 2
    return Round(trials, shown=not faults or is_noise)


def isolation(survey: Survey) -> Round:
    """Plain requests, while those of the other probes join and leave around them."""
    crowd = []
    for name, requests in survey.served.items():
        for asked in survey.rng.choices(requests, k=2):
            # An option that is wrong alone is here only to disturb the others.
            is_judged = name in survey.right and name in greedy.OPTIONS
            few = replace(asked.without("n"), prompts=asked.prompts[:1])
            crowd.append(Trial(few, greedy.judge if is_judged else unjudged, bool))
    if not crowd:
        raise Untold("its crowd is made of the other probes' requests, and none was served")
    crowd += greedy.plain_trials(survey, 24)
    return play(survey, survey.rng.sample(crowd, len(crowd)))


def odd_requests(survey: Survey) -> Round:
    """One at a time, so that a crash names its cause."""
    prompt = survey.some_paths()[0].prompt
    token = survey.some_paths()[0].tokens[0]

    def odd(**options: Any) -> Request:
        return request(prompt, 3, **options)

    may_be_served = [
        odd(temperature=1, top_p=1e-50),
        odd(temperature=1e-30),
        odd(temperature=1, top_k=_NO_TOKEN),
        odd(allowed_token_ids=[token, token], stop_token_ids=[token + 1] * 2, min_tokens=2),
        odd(temperature=1, seed=-(2**63)),
        odd(temperature=1, top_k=2**32 + 1),
        odd(temperature=1, seed=2**63 + 1),
        odd(stop_token_ids=list(range(300)), min_tokens=2),
        odd(allowed_token_ids=list(range(900)) * 2),
        odd(allowed_token_ids=[token], stop_token_ids=[token], min_tokens=2),
    ]
    invalid = [
        odd(structured_outputs={"regex": "(a"}),
        odd(allowed_token_ids=[token, _NO_TOKEN]),
        odd(logit_bias={_NO_TOKEN: 1}),
        odd(logit_bias={-1: 1}),
        odd(stop_token_ids=[-2], min_tokens=2),
        odd(stop_token_ids=[_NO_TOKEN], min_tokens=2),
        request((token, _NO_TOKEN), 3, repetition_penalty=1.5),
    ]

    def judge(survey: Survey, asked: Request, answers: list[Answer]) -> Fault | None:
        tokens = list(answers[0].tokens)
        if asked in invalid:
            return Fault(asked, "a refusal with status 400", f"the tokens {tokens}")
        if not tokens or min(tokens) < 0:
            return Fault(asked, "tokens of the vocabulary", str(tokens))
        return None

    faults = []
    for asked in may_be_served + invalid:
        faults += play(survey, [Trial(asked, judge)]).faults
    return Round(faults=faults, shown=True)
