"""Turns each bad word into tokens twice: as it is spelt after a space, and with none before it."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ascend_patches.core import runtime
from ascend_patches.features.bad_words.encoder import encoder_of

# The V2 sampler's tables are made this much larger, to hold the spellings that vLLM leaves out.
_ROOM = 3
_QUOTE = '"'


def in_both_spellings(original: Callable[..., Any]) -> Callable[..., Any]:
    """Not a `wrap`, which would log and count a client's bad list as an error of the patch."""

    @functools.wraps(original)
    def update_from_tokenizer(self: Any, tokenizer: Any) -> None:
        if not self.bad_words:
            return
        runtime.count_call("bad_word_spelling")
        quote, tokens_of = _quote_if_it_adds_a_space(tokenizer), encoder_of(tokenizer)
        known: dict[str, list[int]] = {}

        def encode(text: str, add_special_tokens: bool = False) -> list[int]:
            text = text.lstrip() if quote else text
            if text not in known:
                known[text] = tokens_of(text)
            return known[text]

        # vLLM checks the list, and no text is tokenised twice.
        original(self, SimpleNamespace(encode=encode, max_token_id=tokenizer.max_token_id))
        listed = set(map(tuple, self.bad_words_token_ids))
        for word in map(str.lstrip, self.bad_words):
            bare, other = known[word], encode((_QUOTE if quote else " ") + word)
            if other[: len(quote)] == quote:  # or else the quote has merged with the word
                other = other[len(quote) :]
                if other and other[-len(bare) :] != bare and tuple(other) not in listed:
                    self.bad_words_token_ids.append(other)

    return update_from_tokenizer


@functools.lru_cache(maxsize=8)
def _quote_if_it_adds_a_space(tokenizer: Any) -> list[int]:
    """SentencePiece starts every text with a space. A word has none only after another token."""
    quote, bare, spaced, quoted = map(
        encoder_of(tokenizer), (_QUOTE, "the", " the", f"{_QUOTE}the")
    )
    return list(quote) if spaced[-len(bare) :] == bare != quoted[-len(bare) :] else []


def with_room(limit: int) -> int:
    return _ROOM * limit


def limits() -> tuple[int, int]:
    """How many sequences, and tokens, the V2 sampler takes in a list that this process has made."""
    import vllm.envs as envs

    room = _ROOM if runtime.calls["bad_word_spelling"] else 1
    return (
        room * getattr(envs, "VLLM_MAX_NUM_BAD_WORDS", 128),
        room * getattr(envs, "VLLM_MAX_BAD_WORDS_TOTAL_TOKENS", 1024),
    )


class SettingsWithRoom:
    """`vllm.envs`, for the V2 sampler alone. The front end goes on counting as vLLM does."""

    def __init__(self, envs: Any) -> None:
        self._envs = envs

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._envs, name)
        return with_room(value) if "BAD_WORDS" in name else value
