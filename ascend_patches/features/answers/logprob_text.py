"""The text that names each token among the logprobs.

Most of this runs for each token, where a `wrap` would cost a quarter more.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ascend_patches.core import runtime
from ascend_patches.patching import kept

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's
# Bytes that never make a character must not slow every later position.
_MOST_UNFINISHED_TOKENS = 8


@dataclass
class _Unfinished:
    """The chosen tokens of a character that is not whole yet."""

    tokens: tuple[int, ...] = ()


def after_the_chosen_tokens(original: Callable[..., Any]) -> Callable[..., Any]:
    """Name one position's candidates. The token that completes a character gets its text."""

    @functools.wraps(original)
    def verify_tokens(self: Any, decoded_tokens_list: list[str], tokens: list[int]) -> list[str]:
        unfinished = kept.of(self, _Unfinished)
        before, unfinished.tokens = unfinished.tokens, ()
        for place, text in enumerate(decoded_tokens_list):
            if text.endswith(_UNFINISHED):
                joined = self.tokenizer.decode([*before, tokens[place]]) if before else text
                is_unfinished = joined.endswith(_UNFINISHED)
                decoded_tokens_list[place] = "" if is_unfinished else joined
                if is_unfinished and place == 0:  # the token that was chosen
                    unfinished.tokens = (*before, tokens[0])[-_MOST_UNFINISHED_TOKENS:]
        return decoded_tokens_list

    return verify_tokens


def update_prompt_logprobs(original: Any, self: Any, prompt_logprobs_tensors: Any) -> None:
    """The prompt's come after those of the answer's first tokens."""
    of_the_answer = kept.of(self, _Unfinished)
    kept.put(self, _Unfinished())
    original(self, prompt_logprobs_tensors)
    kept.put(self, of_the_answer)


def with_leading_spaces(original: Callable[..., Any]) -> Callable[..., Any]:
    """Put back the space that SentencePiece drops at the start of a text."""

    @functools.wraps(original)
    def convert_ids_list_to_tokens(tokenizer: Any, token_ids: list[int]) -> list[str]:
        texts: list[str] = original(tokenizer, token_ids)
        if spaces := _leading_spaces(tokenizer):
            for place, token in enumerate(token_ids):
                if token in spaces and not texts[place].startswith(_SPACE_MARK):
                    texts[place] = spaces[token] + texts[place].lstrip(" ")
        return texts

    return convert_ids_list_to_tokens


@functools.lru_cache(maxsize=8)
def _leading_spaces(tokenizer: Any) -> dict[int, str]:
    return {
        token: " " * (len(piece) - len(piece.lstrip(_SPACE_MARK)))
        for piece, token in tokenizer.get_vocab().items()
        if piece[:1] == _SPACE_MARK
    }


def with_the_best_of_equal_texts(original: Callable[..., Any]) -> Callable[..., Any]:
    """The completions route lists the top logprobs by their text."""

    @functools.wraps(original)
    def create_logprobs(self: Any, token_ids: Any, top_logprobs: Any, *args: Any, **kw: Any) -> Any:
        result = original(self, token_ids, top_logprobs, *args, **kw)
        for place, shown in enumerate(result.top_logprobs):
            if shown and len(shown) < len(top_logprobs[place]):
                runtime.count_call("logprob_text")
                for entry in top_logprobs[place].values():
                    if entry.logprob > shown.get(entry.decoded_token, entry.logprob):
                        shown[entry.decoded_token] = entry.logprob
        return result

    return create_logprobs
