"""Requests for the ring model that join late, finish early and overflow the KV cache."""

from tests.e2e.engine import request
from tests.e2e.ring_model import words


def _laps(first, length):
    return words(*(first + step % 5 for step in range(length)))


# Several share a ring, so a history or a word that leaks from another request changes the tokens.
REQUESTS = [
    request(_laps(10, 27), max_tokens=30, frequency_penalty=0.9, bad_words=[words(13, 14, 10, 11)]),
    request(_laps(10, 22), max_tokens=9),
    request(_laps(20, 29), max_tokens=28, repetition_penalty=1.35, presence_penalty=0.6),
    request(
        _laps(10, 26),
        joins=2,
        max_tokens=26,
        bad_words=[words(11, 12, 13), words(12, 14, 10, 11), words(1999)],
    ),
    request(
        _laps(2000, 28),  # the last ring of the vocabulary
        joins=3,
        max_tokens=27,
        repetition_penalty=1.1,
        frequency_penalty=0.6,
        presence_penalty=-0.4,
        bad_words=[words(2000, 2001, 2002), words(2004)],
    ),
    request(_laps(20, 23), joins=9, max_tokens=22, frequency_penalty=1.2),
]
WITH_PENALTIES = [0, 2, 4, 5]
WITH_BAD_WORDS = [0, 3, 4]


def engine(model, **overrides):
    """Four requests may run at once, and each grows to two blocks; there are five to share."""
    return {
        "model": str(model),
        "max_model_len": 96,
        "max_num_batched_tokens": 64,  # splits a prompt over two steps
        "num_gpu_blocks_override": 6,  # vLLM keeps one for itself
        "enable_prefix_caching": False,
        **overrides,
    }
