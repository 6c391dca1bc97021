"""Values that no release can serve. Each rule yields the option at fault, and the reason."""

import math
from array import array
from collections.abc import Collection, Iterable, Sequence, Set
from functools import cache
from numbers import Integral
from typing import Annotated, Any

import msgspec
import numpy as np

Errors = Iterable[tuple[str, str]]

_COUNTS = (
    *("seed", "min_tokens", "max_tokens"),
    *("logprobs", "prompt_logprobs", "thinking_token_budget"),
)
_WHOLE = (int, Integral)  # the first is much the quicker to test
MANY = 2000  # for fewer ids, a call of numpy costs more than it saves
_LONGEST_OUTPUT = 2**30  # the V2 runner adds it to the prompt's length in an int32
_SEEDS = 2**61 - 1  # a prime, so that seeds that differ only in their high bits stay apart
_FP32_LEAST, _FP32_MOST = 1.2e-38, 3.4e38
_TOO_WIDE = "is {}, which does not fit a 32-bit float. Use a value nearer to 1"
_TOO_MANY = "is more than the {} tokens of the vocabulary. Use -1 for all of them"


def in_options(params: Any, vocab: int) -> Errors:
    for name in _COUNTS:
        value = getattr(params, name, None)
        if value is not None and not isinstance(value, _WHOLE):
            yield name, "must be a whole number"
    if params.temperature and not _FP32_LEAST <= params.temperature <= _FP32_MOST:
        yield "temperature", _TOO_WIDE.format(params.temperature)
    if params.repetition_penalty and not _FP32_LEAST <= params.repetition_penalty <= _FP32_MOST:
        yield "repetition_penalty", _TOO_WIDE.format(params.repetition_penalty)
    if params.logit_bias and not _are_finite(params.logit_bias.values()):
        yield "logit_bias", "holds NaN or infinity. Use values from -100 to 100"
    if params.logprobs and params.logprobs > vocab:
        yield "logprobs", _TOO_MANY.format(vocab)
    if params.prompt_logprobs and params.prompt_logprobs > vocab:
        yield "prompt_logprobs", _TOO_MANY.format(vocab)
    # Without min_tokens a stray stop id is harmless, and clients of several models send them.
    if params.min_tokens and (stops := getattr(params, "stop_token_ids", None)):
        yield from in_tokens("stop_token_ids", stops, vocab)
    if params.allowed_token_ids:
        yield from in_tokens("allowed_token_ids", params.allowed_token_ids, vocab)
    if chosen := getattr(params, "logprob_token_ids", None):
        yield from in_tokens("logprob_token_ids", chosen, vocab)
        if len(chosen) > vocab:
            yield "logprob_token_ids", "is longer than the vocabulary. Name each id once"


def in_bias_ids(params: Any, vocab: int) -> Errors:
    """vLLM's Python front end checks these itself."""
    return in_tokens("logit_bias", list(params.logit_bias or ()), vocab)


def in_tokens(name: str, ids: Collection[Any], vocab: int) -> Errors:
    """A loop is many times slower, so it reads only a list that has failed a quick test."""
    if isinstance(ids, np.ndarray) and len(ids):  # as a later release's engine holds a prompt
        ids = [int(ids.min()), int(ids.max())]
    if len(ids) >= MANY:
        largest = largest_of(ids)
        return _strays(name, ids, vocab) if largest is None or largest >= vocab else ()
    try:
        msgspec.convert((ids,), _tokens_below(vocab))
    except msgspec.ValidationError:  # it refuses numpy's ints too, which are sound
        return _strays(name, ids, vocab)
    return ()


def largest_of(ids: Collection[Any]) -> int | None:
    """None if one of them can be no model's token."""
    try:
        packed = array("I", ids)
    except (TypeError, OverflowError):
        return None
    return packed[np.frombuffer(packed, "I").argmax()]


@cache
def _tokens_below(vocab: int) -> Any:
    """msgspec reads a struct's type once, and a bare list's at each call."""
    tokens: Any = list[Annotated[int, msgspec.Meta(ge=0, lt=vocab)]]
    return msgspec.defstruct("Tokens", [("ids", tokens)], array_like=True)


def _strays(name: str, ids: Collection[Any], vocab: int) -> Errors:
    for token in ids:
        if not (isinstance(token, _WHOLE) and 0 <= int(token) < vocab):
            yield name, _outside(token, vocab)


def in_bans(params: Any, words: Sequence[list[int]], stops: Set[int]) -> Errors:
    if not all(words):
        yield "bad_words", "holds a word that has no tokens. Remove it"
    if allowed := params.allowed_token_ids:
        banned = {word[0] for word in words if len(word) == 1}
        if all(map(banned.__contains__, allowed)):
            yield "allowed_token_ids", "holds only tokens that bad_words bans. Allow another"
        bans_stops = params.min_tokens and params.structured_outputs is None
        if bans_stops and all(token in banned or token in stops for token in allowed):
            yield (
                "allowed_token_ids",
                "holds only stop tokens, which min_tokens bans. Allow another",
            )


def bring_in_range(params: Any, longest: int, seed_bits: int) -> None:
    """Give a number that the worker cannot hold one that means the same."""
    if params.max_tokens > _LONGEST_OUTPUT:
        params.max_tokens = _LONGEST_OUTPUT
    if params.min_tokens > longest:
        params.min_tokens = longest
    # Each of the n completions adds its index to the seed.
    if params.seed is not None and not -(2**63) <= params.seed <= 2**seed_bits - params.n:
        params.seed %= _SEEDS


def _are_finite(biases: Collection[Any]) -> bool:
    """As 32-bit floats. Minus infinity may stay: it bans a token."""
    try:
        # None is longer than their vector, and that is several times quicker to learn.
        return math.hypot(*biases) <= _FP32_MOST or all(bias <= _FP32_MOST for bias in biases)
    except (TypeError, OverflowError):
        return False


def _outside(stray: Any, vocab: int) -> str:
    return f"holds {stray!r:.40}, which is not a token of this model. Use ids from 0 to {vocab - 1}"
