"""Tokenises a request's words while another thread may be tokenising a prompt."""

import functools
from collections.abc import Callable
from typing import Any


@functools.lru_cache(maxsize=8)
def encoder_of(tokenizer: Any) -> Callable[[str], list[int]]:
    """Hugging Face's `encode` resets the truncation that all threads share, or fails if in use.

    Ours has settings of its own. It shares the vocabulary, which would be slow to copy.
    """
    from tokenizers import Tokenizer

    shared: Tokenizer | None = getattr(tokenizer, "backend_tokenizer", None)
    if not isinstance(shared, Tokenizer):
        return lambda text: tokenizer.encode(text=text, add_special_tokens=False)
    own: Tokenizer = Tokenizer(shared.model)
    own.normalizer, own.pre_tokenizer = shared.normalizer, shared.pre_tokenizer
    own.add_tokens([token for _, token in sorted(shared.get_added_tokens_decoder().items())])
    own.encode_special_tokens = shared.encode_special_tokens
    return lambda text: own.encode(text, add_special_tokens=False).ids
