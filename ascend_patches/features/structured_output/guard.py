"""Decides where a grammar ends, for every back end. The back end is left with the text."""

import functools
import json
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ascend_patches.core import runtime
from ascend_patches.features.structured_output import verdict
from ascend_patches.features.structured_output.errors import FAILED, Uncompiled, as_grammar
from ascend_patches.features.structured_output.schemas import Original
from ascend_patches.patching import kept

if TYPE_CHECKING:
    from llguidance import LLMatcher
    from outlines_core import Guide
    from transformers import AddedToken, PreTrainedTokenizerBase

_DEAD_END = (
    f"{FAILED}cannot be completed: no token fits the grammar and the other options. Loosen "
    "allowed_token_ids, bad_words or stop_token_ids, or simplify the grammar."
)


def create_grammar(original: Any, self: Any, request: Any) -> Any:
    return _guard(
        functools.partial(original, self, request), request, self.backend, _WithoutUnseenDrafts
    )


def create_grammar_with(original: Any, request: Any, backend: Any) -> Any:
    return _guard(functools.partial(original, request, backend), request, backend, Guarded)


def _guard(create: Callable[[], Any], request: Any, backend: Any, kind: "type[Guarded]") -> Any:
    runtime.count_call("grammar_holds")
    # Clients of several models send stop ids outside the vocabulary, which xgrammar would refuse.
    stops = request.sampling_params.all_stop_token_ids
    stops -= {token for token in stops if not 0 <= token < backend.vocab_size}
    grammar = create()
    if isinstance(grammar, Uncompiled) or _end_token(backend) is None:
        return grammar
    return as_grammar(kind(grammar, request, backend))


class Guarded:
    """Has the methods of a grammar that the schedulers call.

    Each end token is allowed just where the text is complete, and what follows it is free. vLLM
    accepts draft tokens to make their masks, and then rolls them back.
    """

    def __init__(self, grammar: Any, request: Any, backend: Any) -> None:
        from vllm.v1.structured_output.backend_types import StructuredOutputOptions as Kind

        params, tokenizer = request.sampling_params, backend.tokenizer
        self._grammar = grammar
        self._request: Any = weakref.proxy(request)
        self._guidance: LLMatcher | None = getattr(grammar, "ll_matcher", None)
        self._outlines: Guide | None = getattr(grammar, "guide", None)
        self._eos: int = _end_token(backend)
        self._allowed = frozenset(params.allowed_token_ids or ())
        stops: set[int] = params.all_stop_token_ids
        self._ends = frozenset({self._eos, *stops})
        kind, source = request.structured_output_request.structured_output_key
        self._not_text = self._ends
        if kind is Kind.STRUCTURAL_TAG or (kind is Kind.GRAMMAR and "::=" not in source):
            # These and Lark name special tokens on purpose, such as the one that ends a tool call.
            self._not_text -= _spelled_in(source, stops, tokenizer)
        elif params.skip_special_tokens:
            self._not_text |= _special_ids(backend)
        schema = kept.find(request.structured_output_request, Original) or source
        self._judge = verdict.judge_for(schema) if kind is Kind.JSON else None
        self._tokenizer = tokenizer
        self._taken: list[int] = []  # by the back end
        self._read = 0  # how many those are
        self._masked = -1  # `_read` at the last mask
        # The values of `_read` at which the text can go on only with a stop id.
        self._cornered: set[int] = set()
        self._ended = self._failed = False
        self._bitmask: Tensor | None = None

    def is_terminated(self) -> bool:
        return self._ended

    def fill_bitmask(self, bitmask: Tensor, index: int) -> None:
        self._grammar.fill_bitmask(bitmask, index)
        self._masked = self._read
        if bitmask is not self._bitmask:
            self._bitmask, self._array = bitmask, bitmask.numpy()
            rows = _rows(self._not_text, self._ends, bitmask.shape[1])
            self._span, self._text_row, self._ends_row = rows
        row = self._array[index, self._span]
        is_complete = self._array.item(index, self._eos >> 5) >> (self._eos & 31) & 1
        stops_as_text = None if is_complete or len(self._ends) == 1 else row & self._ends_row
        row &= self._text_row
        if is_complete:
            row |= self._ends_row
        elif stops_as_text is not None and not self._array[index].any():
            row |= stops_as_text
            self._cornered.add(self._read)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        """Leaves out a draft of an end token, which the same step can still sample."""
        for count, token in enumerate(tokens):
            if token < 0 or token in self._ends or token in self._not_text:
                tokens = tokens[:count]
                break
        return self._grammar.validate_tokens(tokens) if tokens and not self._ended else []

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        if self._failed:
            return False  # the front end has not ended the request, so the scheduler must
        for token in tokens:
            if self._ended:
                break
            if self._allowed and token not in self._allowed:
                pass
            elif token in self._ends:
                if self._may_end_with(token):
                    self._end()
                    break
            elif self._take(request_id, token):
                self._taken.append(token)
                self._read += 1
                continue
            if self._read > self._masked:
                return False  # it was sampled with no mask, which is the engine's fault
            # It is a wrong draft, which will be rolled back, or the options left no token.
            self._ended = self._failed = True
            self._request.stop_reason = _DEAD_END
        return True

    def rollback(self, count: int) -> None:
        if self._failed:
            self._request.stop_reason = None
        count -= self._ended
        self._ended = self._failed = False
        if count:
            self._grammar.rollback(count)
            self._read -= count
            del self._taken[-count:]

    def _end(self) -> None:
        self._ended = True
        is_judged = self._read not in self._cornered  # or else the client's own stop cuts the text
        if self._judge and is_judged and (fault := self._judge(self._taken, self._tokenizer)):
            self._failed, self._request.stop_reason = True, FAILED + fault

    def _take(self, request_id: str, token: int) -> bool:
        if token < 0 or token in self._not_text:
            return False
        # Guidance takes anything once the text is complete, and never recovers from a wrong token.
        if self._guidance and not self._grammar.validate_tokens([token]):
            return False
        return bool(self._grammar.accept_tokens(request_id, [token]))

    def _may_end_with(self, token: int) -> bool:
        is_text = token not in self._not_text or self._read in self._cornered
        if is_text and self._grammar.validate_tokens([token]):
            return True
        if self._guidance:  # after an error, its mask holds the end token alone
            return self._guidance.is_accepting() and not self._guidance.is_error()
        if self._outlines:
            return bool(self._outlines.is_finished())
        return bool(self._grammar.validate_tokens([self._eos]))


class _WithoutUnseenDrafts(Guarded):
    """For an engine that fetches draft tokens only while one of the request's steps is in flight.

    After a pause or a missed step it would leave their rows unmasked, so that step has no drafts.
    """

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        request = self._request
        if not request.num_output_placeholders and -1 in request.spec_token_ids:
            request.spec_token_ids = []
        return super().accept_tokens(request_id, tokens)


class _End(NamedTuple):
    token: Any


def _end_token(backend: Any) -> Any:
    """A tokenizer looks it up anew each time, which is slow."""
    return (
        kept.find(backend, _End) or kept.put(backend, _End(backend.tokenizer.eos_token_id))
    ).token


class _Special(set[int]):
    """The answer's text leaves them out, so they cannot count towards the grammar."""


def _special_ids(backend: Any) -> _Special:
    if (special := kept.find(backend, _Special)) is None:
        tokenizer: PreTrainedTokenizerBase = backend.tokenizer
        added: dict[int, AddedToken] = getattr(tokenizer, "added_tokens_decoder", {})
        special = kept.put(backend, _Special(key for key, word in added.items() if word.special))
    return special


def _spelled_in(source: str, tokens: set[int], tokenizer: Any) -> set[int]:
    words = {token: tokenizer.decode([token], skip_special_tokens=False) for token in tokens}
    return {
        token
        for token, word in words.items()
        if word and (word in source or json.dumps(word)[1:-1] in source)
    }


@functools.lru_cache(maxsize=256)
def _rows(
    not_text: frozenset[int], ends: frozenset[int], words: int
) -> tuple[slice, NDArray[np.int32], NDArray[np.int32]]:
    """Only the span of a row that holds those tokens, which mostly lie together."""
    span = slice(min(not_text | ends) >> 5, (max(not_text | ends) >> 5) + 1)

    def packed(tokens: frozenset[int]) -> NDArray[np.int32]:
        bits = np.zeros(words * 32, bool)
        bits[[token for token in tokens if token < len(bits)]] = True
        return np.packbits(bits, bitorder="little").view(np.int32)[span]

    return span, ~packed(not_text), packed(ends)
