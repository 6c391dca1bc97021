"""What a client asks of an engine, and what it gets back, as plain data."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Request:
    prompt: list
    options: dict  # the arguments of `SamplingParams`
    joins: int = 0  # the step at which it arrives
    invalid: bool = False  # to serve it is to ignore a part of it
    undefined: bool = False  # vLLM documents no answer, so any real tokens will do


@dataclass(frozen=True)
class Pause:
    """Patches are off for these steps, as between `disable` and `enable`."""

    patch_ids: list
    steps: range


@dataclass(frozen=True)
class Completion:
    tokens: list
    finish: str
    text: str = ""
    logprobs: list | None = None  # for each token, id -> (value, rank)
    flat: bool = False  # the logprobs came as `FlatLogprobs`
    unpatched: frozenset = frozenset()  # the places of the tokens that were drawn in a `Pause`


@dataclass(frozen=True)
class Answer:
    completions: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    prompt_scores: list | None = None  # of `prompt_logprob_token_ids`
    refusal: str | None = None
    server_error: bool = False  # the refusal is not one that a server reports as the client's
