"""Options that end an answer, or keep it going."""

from collections.abc import Callable
from typing import Any

from ascend_patches.remote.messages import Answer, Request, Tokens, request
from ascend_patches.remote.survey import COMMON_IDS, LENGTH, Survey, Untold
from ascend_patches.remote.trials import Fault, Round, Trial, play

_REPEATS = {"max_pattern_size": 4, "min_count": 2}
_FINISHED_CHAT = [{"role": "user", "content": "Say yes."}, {"role": "assistant", "content": "Yes."}]


def _due(asked: Request, said: Tokens) -> str | None:
    """The finish reason that these tokens call for."""
    if said[-1] in asked.options.get("stop_token_ids", ()):
        return "stop"
    if len(said) == asked.max_tokens:
        return "length"
    sizes = range(1, _REPEATS["max_pattern_size"] + 1)
    repeats = any(said[-2 * size :] == said[-size:] * 2 for size in sizes)
    return "repetition" if repeats and "repetition_detection" in asked.options else None


def judge(survey: Survey, asked: Request, answers: list[Answer]) -> Fault | None:
    answer = answers[0]
    got = f"{list(answer.tokens)}, and the finish reason {answer.finish!r}"
    # The model's end token, or a stop id of the server's own.
    may_stop = not asked.options.get("ignore_eos") or answer.stop is not None
    is_stopped = answer.finish == "stop" and may_stop
    for length in range(1, len(answer.tokens) + 1):
        if due := _due(asked, answer.tokens[:length]):
            if length == len(answer.tokens) and (answer.finish == due or is_stopped):
                return None
            return Fault(asked, f"the finish reason {due!r} after {length} tokens", got)
    return None if is_stopped else Fault(asked, "more tokens", got)


def _ends_by(reason: str) -> Callable[[list[Answer]], bool]:
    return lambda answers: answers[0].finish == reason


def max_tokens(survey: Survey) -> Round:
    requests = map(request, (path.prompt for path in survey.some_paths()), (1, 2, 3, 4, 6))
    return play(survey, [Trial(each, judge, _ends_by("length")) for each in requests])


def stop_token_ids(survey: Survey) -> Round:
    trials = []
    for path, place in zip(survey.some_paths(), (1, 2, 0, 4), strict=False):
        asked = request(path.prompt, place + 4, stop_token_ids=list(path.tokens[place:][:1]))
        trials.append(Trial(asked, judge, lambda answers: answers[0].stop is not None))
    return play(survey, trials)


def repetition_detection(survey: Survey) -> Round:
    requests = [request(p.prompt, LENGTH + 3, repetition_detection=_REPEATS) for p in survey.paths]
    return play(survey, [Trial(each, judge, _ends_by("repetition")) for each in requests])


def ignore_eos(survey: Survey) -> Round:
    def ended(answers: list[Answer]) -> list[Answer]:
        return [answer for answer in answers if answer.finish == "stop"]

    if not (ends := ended(survey.paths)):
        # A model ends its turn where a finished chat does. A base model has only luck to offer.
        chat = survey.api.tokenize(_FINISHED_CHAT, add_generation_prompt=False)
        prompts = [chat[:-cut] for cut in (1, 2, 3) if chat[:-cut]]
        prompts = prompts or [(token,) for token in survey.rng.sample(COMMON_IDS, 16)]
        ends = ended(survey.plain(Request(tuple(prompts), 3 if chat else LENGTH)))
    if not ends:
        raise Untold("the model ended none of its answers by itself")
    end_tokens = {answer.tokens[-1] for answer in ends}

    def passes_the_end(answers: list[Answer]) -> bool:
        return not end_tokens.isdisjoint(answers[0].tokens[:-1])

    requests = [request(each.prompt, len(each.tokens) + 2, ignore_eos=True) for each in ends[:2]]
    return play(survey, [Trial(each, judge, passes_the_end) for each in requests])


def stop(survey: Survey) -> Round:
    """A stop string spans two tokens. A later one, which draft tokens reach too, is named first."""
    trials: list[Trial] = []
    paths = survey.some_paths()
    # An answer that goes on repeating its prompt gets n-gram draft tokens from the start.
    looping = min(paths, key=lambda path: len(set(path.tokens[-6:])))
    for path in survey.plain(request(looping.prompt + looping.tokens, 5)) + paths:
        pieces, place = survey.pieces(path), 1 + len(trials) % 3
        if len(pieces) > place + 1 and path.text.startswith("".join(pieces)) and len(trials) < 5:
            stops = [pieces[place] + pieces[place + 1], pieces[place - 1][-1] + pieces[place]]
            options = {"stop": stops, "include_stop_str_in_output": len(trials) == 3}
            trials.append(_stop_trial(path, pieces, options))
    return play(survey, trials)


def _stop_trial(path: Answer, pieces: list[str], options: dict[str, Any]) -> Trial:
    stops = options["stop"]
    texts = ["".join(pieces[:length]) for length in range(len(pieces) + 1)]
    length = next(at for at, text in enumerate(texts) if any(each in text for each in stops))
    # One token may complete both, and then either may end the answer.
    keeps = options["include_stop_str_in_output"]
    rights = [
        (texts[length].partition(each)[0] + each * keeps, each, length)
        for each in stops
        if each in texts[length]
    ]

    def follows(answers: list[Answer]) -> bool:
        return answers[0].tokens[:length] == path.tokens[:length]

    def judge_stop(survey: Survey, asked: Request, answers: list[Answer]) -> Fault | None:
        got = (answers[0].text, answers[0].stop, len(answers[0].tokens))
        if not follows(answers) or got in rights:
            return None
        words = "the text {!r}, stopped by {!r} after {} tokens"
        return Fault(asked, words.format(*rights[0]), words.format(*got))

    return Trial(request(path.prompt, length + 4, **options), judge_stop, follows)
