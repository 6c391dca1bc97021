"""A request in the middle of decoding, with every option that bears on tokens or logprobs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_NOT_PARAMETERS = ("prompt", "output", "drafts", "bad_words", "options")


@dataclass
class Request:
    """The options are named as in vLLM's SamplingParams. A request is greedy by default."""

    prompt: list[int] = field(default_factory=lambda: [1])
    output: list[int] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    bad_words: list[list[int]] = field(default_factory=list)  # as token ids
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    min_tokens: int | None = None
    max_tokens: int = 1 << 20
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    thinking_token_budget: int | None = None
    structured_outputs: Any = None
    extra_args: dict[str, Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # any other field of SamplingParams

    @property
    def penalties(self) -> tuple[float, float, float]:
        return self.repetition_penalty, self.frequency_penalty, self.presence_penalty

    @property
    def rows(self) -> int:
        """Its rows of logits in a whole step: one for each draft token, and one more."""
        return len(self.drafts) + 1

    def sampling_params(self, kind: Callable[..., Any]) -> Any:
        """An option that is not set is not passed, since an older release may lack it."""
        given = {k: v for k, v in vars(self).items() if k not in _NOT_PARAMETERS and v is not None}
        params = kind(**given, **self.options)
        params._bad_words_token_ids = self.bad_words or None  # a tokenizer's job
        return params


# A row of logits: its request, and how many of that request's draft tokens it follows.
Row = tuple[Request, int]
