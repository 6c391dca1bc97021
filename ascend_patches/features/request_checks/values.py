"""Values that no release can serve. Each rule yields the option at fault, and the reason."""

from array import array
from collections.abc import Collection, Iterator, Sequence, Set
from numbers import Integral
from typing import Any

import numpy as np

Errors = Iterator[tuple[str, str]]

_COUNTS = (
    *("seed", "min_tokens", "max_tokens"),
    *("logprobs", "prompt_logprobs", "thinking_token_budget"),
)
_WHOLE = (int, Integral)  # the first is much the quicker to test
_FEW = 256  # for so few ids, a call of numpy costs more than it saves
_LONGEST_OUTPUT = 2**30  # the V2 runner adds it to the prompt's length in an int32
_SEEDS = 2**61 - 1  # a prime, so that seeds that differ only in their high bits stay apart
_FP32_LEAST, _FP32_MOST = 1.2e-38, 3.4e38


def in_numbers(params: Any, vocab: int) -> Errors:
    for name in _COUNTS:
        value = getattr(params, name, None)
        if value is not None and not isinstance(value, _WHOLE):
            yield name, "must be a whole number"
    for name in ("temperature", "repetition_penalty"):
        value = getattr(params, name)
        if value and not _FP32_LEAST <= value <= _FP32_MOST:
            yield name, f"is {value}, which does not fit a 32-bit float. Use a value nearer to 1"
    if params.logit_bias and not _largest("d", params.logit_bias.values()) <= _FP32_MOST:
        yield "logit_bias", "holds NaN or infinity. Use values from -100 to 100"
    for name in ("logprobs", "prompt_logprobs"):
        if (getattr(params, name) or 0) > vocab:
            yield name, f"is more than the {vocab} tokens of the vocabulary. Use -1 for all of them"


def in_ids(params: Any, vocab: int) -> Errors:
    # Without min_tokens a stray stop id is harmless, and clients of several models send them.
    if params.min_tokens and (stops := getattr(params, "stop_token_ids", None)):
        yield from _in_tokens("stop_token_ids", stops, vocab)
    if params.allowed_token_ids:
        yield from _in_tokens("allowed_token_ids", params.allowed_token_ids, vocab)
    if chosen := getattr(params, "logprob_token_ids", None):
        yield from _in_tokens("logprob_token_ids", chosen, vocab)
        if len(chosen) > vocab:
            yield "logprob_token_ids", "is longer than the vocabulary. Name each id once"


def in_bias_ids(params: Any, vocab: int) -> Errors:
    """vLLM's Python front end checks these itself."""
    return _in_tokens("logit_bias", params.logit_bias or (), vocab)


def in_prompt(tokens: Any, vocab: int) -> Errors:
    """Later releases may hold it in an array."""
    is_array = hasattr(tokens, "dtype") and len(tokens)
    return _in_tokens(
        "prompt", [int(tokens.min()), int(tokens.max())] if is_array else tokens, vocab
    )


def _in_tokens(name: str, ids: Collection[Any], vocab: int) -> Errors:
    if not _largest("I", ids) < vocab:
        for token in ids:
            if not (isinstance(token, _WHOLE) and 0 <= int(token) < vocab):
                yield name, _outside(token, vocab)


def in_bans(params: Any, words: Sequence[list[int]], stops: Set[int]) -> Errors:
    if not all(words):
        yield "bad_words", "holds a word that has no tokens. Remove it"
    if allowed := params.allowed_token_ids:
        banned = {word[0] for word in words if len(word) == 1}
        if all(token in banned for token in allowed):
            yield "allowed_token_ids", "holds only tokens that bad_words bans. Allow another"
        bans_stops = params.min_tokens and params.structured_outputs is None
        if bans_stops and all(token in banned or token in stops for token in allowed):
            yield (
                "allowed_token_ids",
                "holds only stop tokens, which min_tokens bans. Allow another",
            )


def bring_in_range(params: Any, longest: int, seed_bits: int) -> None:
    """Give a number that the worker cannot hold one that means the same."""
    params.max_tokens = min(params.max_tokens, _LONGEST_OUTPUT)
    params.min_tokens = min(params.min_tokens, longest)
    # Each of the n completions adds its index to the seed.
    if params.seed is not None and not -(2**63) <= params.seed <= 2**seed_bits - params.n:
        params.seed %= _SEEDS


def _largest(type_code: str, values: Collection[Any]) -> float:
    """Many times faster than a loop. NaN if one of them is not of that C type."""
    try:
        packed = array(type_code, values if isinstance(values, list) else list(values))
    except (TypeError, OverflowError):
        return np.nan
    if type_code == "I" and len(packed) < _FEW:
        return max(values, default=0)
    return packed[np.frombuffer(packed, type_code).argmax()]


def _outside(stray: Any, vocab: int) -> str:
    return f"holds {stray!r:.40}, which is not a token of this model. Use ids from 0 to {vocab - 1}"
