"""Values that no release can serve. Each rule yields the option at fault, and the reason."""

import math
from collections.abc import Iterable, Iterator, Sequence, Set
from numbers import Integral
from typing import Any

Errors = Iterator[tuple[str, str]]

_COUNTS = ("seed", "min_tokens", "max_tokens", "logprobs", "prompt_logprobs")
_FP32_LEAST, _FP32_MOST = 1.2e-38, 3.4e38


def in_numbers(params: Any, vocab: int, longest: int, seed_bits: int) -> Errors:
    for name in (*_COUNTS, "thinking_token_budget"):
        if not isinstance(getattr(params, name, None), Integral | None):
            yield name, "must be a whole number"
    for name in ("temperature", "repetition_penalty"):
        value = getattr(params, name)
        if value and not _FP32_LEAST <= value <= _FP32_MOST:
            yield name, f"is {value}, which does not fit a 32-bit float. Use a value nearer to 1"
    if any(math.isnan(bias) or bias > _FP32_MOST for bias in (params.logit_bias or {}).values()):
        yield "logit_bias", "holds NaN or infinity. Use values from -100 to 100"
    # Each of the n answers takes the next seed.
    if params.seed is not None and not -(2**63) <= params.seed <= 2**seed_bits - params.n:
        yield "seed", f"is too large. Use one from -2**63 to 2**{seed_bits} - n"
    for name in ("logprobs", "prompt_logprobs"):
        if (getattr(params, name) or 0) > vocab:
            yield name, f"is more than the {vocab} tokens of the vocabulary. Use -1 for all of them"
    if params.min_tokens > longest:
        yield "min_tokens", f"is more than the model's length of {longest}. Lower it"


def in_ids(params: Any, vocab: int) -> Errors:
    # Without min_tokens a stray stop id is harmless, and clients of several models send them.
    stops = ["stop_token_ids"] if params.min_tokens else []
    for name in ("allowed_token_ids", "logit_bias", "logprob_token_ids", *stops):
        for stray in _strays(getattr(params, name, None) or (), vocab):
            yield name, _outside(stray, vocab)
    if len(getattr(params, "logprob_token_ids", None) or ()) > vocab:
        yield "logprob_token_ids", "is longer than the vocabulary. Name each id once"


def in_prompt(tokens: Sequence[int], vocab: int) -> Errors:
    for stray in _strays((min(tokens, default=0), max(tokens, default=0)), vocab):
        yield "prompt", _outside(stray, vocab)


def in_bans(params: Any, words: list[list[int]], stops: Set[int]) -> Errors:
    if not all(words):
        yield "bad_words", "holds a word that has no tokens. Remove it"
    if params.allowed_token_ids:
        left = set(params.allowed_token_ids) - {word[0] for word in words if len(word) == 1}
        if not left:
            yield "allowed_token_ids", "holds only tokens that bad_words bans. Allow another"
        if params.min_tokens and left <= stops and params.structured_outputs is None:
            yield (
                "allowed_token_ids",
                "holds only stop tokens, which min_tokens bans. Allow another",
            )


def _strays(ids: Iterable[Any], vocab: int) -> Iterator[Any]:
    return (token for token in ids if not (isinstance(token, Integral) and 0 <= int(token) < vocab))


def _outside(stray: Any, vocab: int) -> str:
    return f"holds {stray!r:.40}, which is not a token of this model. Use ids from 0 to {vocab - 1}"
