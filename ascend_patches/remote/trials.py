"""Sends a round of requests at once, and judges each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ascend_patches.remote.api import CLIENTS, Failure, Outcome
from ascend_patches.remote.messages import Answer, Request, Tokens
from ascend_patches.remote.survey import Survey


@dataclass(frozen=True)
class Fault:
    request: Request
    expected: str
    got: str
    # The row that it rests on. A row's noise may repeat, so its faults count as one.
    history: Tokens | None = None
    beside: Sequence[Request] = ()  # if the request is right alone


Judge = Callable[[Survey, Request, list[Answer]], Fault | None]


@dataclass(frozen=True)
class Trial:
    request: Request
    judge: Judge
    # Tells whether answers that passed would have failed without the option.
    shows: Callable[[list[Answer]], bool] = lambda answers: False


@dataclass
class Round:
    trials: Sequence[Trial] = ()
    faults: list[Fault] = field(default_factory=list)
    refusal: str = ""
    is_served: bool = True  # no request got an error
    shown: bool = False  # the option was seen to act


def unjudged(survey: Survey, asked: Request, answers: list[Answer]) -> None:
    """For a request that only has to be answered."""


def play(survey: Survey, trials: Sequence[Trial], clients: int = CLIENTS) -> Round:
    played, requests = Round(trials), [trial.request for trial in trials]
    for trial, outcome in zip(trials, survey.api.ask_all(requests, clients), strict=True):
        played.is_served &= not isinstance(outcome, Failure)
        if isinstance(outcome, Failure) and outcome.is_refusal:
            played.refusal = outcome.error
        elif fault := _fault(survey, trial, outcome):
            if again := _fault(survey, trial, survey.api.ask_all([trial.request])[0]):
                played.faults += [fault, again]
            else:
                others = [each for each in requests if each.options and each != trial.request]
                played.faults.append(replace(fault, beside=others))
            if is_proof(played.faults):
                break
        elif not isinstance(outcome, Failure):
            played.shown = played.shown or trial.shows(outcome)
    return played


def is_proof(faults: Sequence[Fault]) -> bool:
    """Nothing is called wrong until it was seen twice."""
    return len({fault.history or place for place, fault in enumerate(faults)}) > 1


def _fault(survey: Survey, trial: Trial, outcome: Outcome) -> Fault | None:
    if isinstance(outcome, Failure):
        return Fault(trial.request, "an answer, or a refusal with status 400", outcome.error)
    if len(outcome) != trial.request.answers:
        return Fault(trial.request, f"{trial.request.answers} answers", str(len(outcome)))
    return trial.judge(survey, trial.request, outcome)
