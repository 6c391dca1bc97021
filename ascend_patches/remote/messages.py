"""A request and its answers, to and from the JSON of vLLM's two routes."""

from dataclasses import dataclass, field, replace
from typing import Any

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
# A server takes what a request leaves out from the model's generation config.
NEUTRAL = {
    **dict.fromkeys(("temperature", "top_k", "min_p", "presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("top_p", "repetition_penalty"), 1),
}

Tokens = tuple[int, ...]
Row = dict[int, float]  # token -> logprob, the best first


@dataclass(frozen=True)
class Request:
    """A greedy request, unless its options say otherwise. Each prompt gets its own answer."""

    prompts: tuple[Tokens | str, ...]
    max_tokens: int
    options: dict[str, Any] = field(default_factory=dict)
    route: str = COMPLETIONS

    def without(self, option: str) -> "Request":
        return replace(self, options={k: v for k, v in self.options.items() if k != option})

    @property
    def answers(self) -> int:
        count = self.options.get("n")
        return len(self.prompts) * (count if isinstance(count, int) else 1)

    def body(self, common: dict[str, Any]) -> dict[str, Any]:
        first = self.prompts[0]
        prompt: dict[str, Any] = {"prompt": self.prompts if self.prompts[1:] else first}
        if self.route == CHAT:
            prompt = {"messages": [{"role": "user", "content": first}]}
        ids = {"return_token_ids": True}
        if "logprobs" in self.options:
            ids["return_tokens_as_token_ids"] = True
        asked = prompt | {"max_tokens": self.max_tokens} | self.options
        return asked | {k: v for k, v in (NEUTRAL | common | ids).items() if k not in asked}


def request(prompt: Tokens | str, max_tokens: int, times: int = 1, **options: Any) -> Request:
    return Request((prompt,) * times, max_tokens, options)


@dataclass(frozen=True)
class Answer:
    prompt: Tokens
    tokens: Tokens
    text: str
    finish: str | None
    stop: int | str | None
    has_reasoning: bool
    logprobs: list[float]  # of `tokens`
    rows: list[Row]
    prompt_rows: list[Row]  # from the prompt's second token
    prompt_ranks: list[dict[int, int]]

    @property
    def histories(self) -> list[Tokens]:
        """All that came before each token."""
        return [self.prompt + self.tokens[:place] for place in range(len(self.tokens))]


def answers_in(data: Any) -> list[Answer]:
    """Raises KeyError, TypeError, ValueError or AttributeError if it is not vLLM's."""
    return [_answer(choice, data) for choice in data["choices"]]


def _answer(choice: Any, data: Any) -> Answer:
    message, logprobs = choice.get("message") or {}, choice.get("logprobs") or {}
    of_prompt = [row or {} for row in (choice.get("prompt_logprobs") or [])[1:]]
    return Answer(
        prompt=tuple(map(int, choice.get("prompt_token_ids") or data["prompt_token_ids"])),
        tokens=tuple(map(int, choice["token_ids"])),
        text=str(choice.get("text") or message.get("content") or ""),
        finish=choice["finish_reason"],
        stop=choice.get("stop_reason"),
        has_reasoning=bool(message.get("reasoning") or message.get("reasoning_content")),
        logprobs=list(map(_number, logprobs.get("token_logprobs", []))),
        rows=[_row(row or {}) for row in logprobs.get("top_logprobs", [])],
        prompt_rows=[_row({t: each["logprob"] for t, each in row.items()}) for row in of_prompt],
        prompt_ranks=[{int(t): int(each["rank"]) for t, each in row.items()} for row in of_prompt],
    )


def _row(given: dict[str, Any]) -> Row:
    row = {int(token.removeprefix("token_id:")): _number(value) for token, value in given.items()}
    return dict(sorted(row.items(), key=lambda item: -item[1]))


def _number(value: Any) -> float:
    return float("nan" if value is None else value)
