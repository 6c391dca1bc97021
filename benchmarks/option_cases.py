"""The requests of `benchmarks.options`. A test fails if a field of `SamplingParams` has none."""

from collections.abc import Callable
from functools import partial
from itertools import count, islice, product
from string import ascii_lowercase
from typing import Any, NamedTuple

import numpy as np

# The model's own tokens. The 256 bytes follow them, and then words.
SPECIAL = ("<s>", "</s>", "<think>", "</think>")
THINK, END_OF_THOUGHT, FIRST_WORD = 2, 3, len(SPECIAL) + 256
PROMPT = 200
_serials = count()

# Fields of `SamplingParams`, and `prompt`. A value that is a function is called for each request.
Options = dict[str, Any]


class Case(NamedTuple):
    """The options at a size, and the usual size in each part: 1 if it has none, 0 to leave out."""

    options: Callable[[int], Options]
    admission: int = 1
    engine: int = 1
    sampler: int = 0


def ids(size: int) -> list[int]:
    """The model says none of these."""
    return list(range(FIRST_WORD + 1, FIRST_WORD + 1 + size))


def _words(size: int) -> list[str]:
    return list(map("".join, islice(product(ascii_lowercase, repeat=5), 1000, 1000 + size)))


def _new(words: list[str]) -> list[str]:
    """No cache has seen these."""
    return [f"{next(_serials)}{word}" for word in words]


def _set(**options: Any) -> Case:
    return Case(lambda _: dict(options))


def _random(**options: Any) -> Case:
    return Case(lambda _: {"temperature": 0.7, **options}, sampler=1)


def _grammar(kind: str, source: Any) -> Options:
    """vLLM writes to the object, so each request has its own."""
    from vllm.sampling_params import StructuredOutputsParams

    def make() -> Any:
        return StructuredOutputsParams(**{kind: source() if callable(source) else source})

    return {"structured_outputs": make}


def _schema(size: int, is_new: bool = False, **limits: Any) -> Options:
    field = {"type": "string", "pattern": "^[a-z]+$", **limits}
    words = _words(size)

    def make() -> Options:
        names = _new(words) if is_new else words
        return {"type": "object", "properties": dict.fromkeys(names, field), "required": names}

    return _grammar("json", make)


def _any_text() -> Options:
    return _grammar("regex", "[a-z ]*")


def _stops(size: int) -> Options:
    return {"min_tokens": 5000, "stop_token_ids": ids(size)}


def _repetitions(size: int) -> Options:
    from vllm import sampling_params

    kind = getattr(sampling_params, "RepetitionDetectionParams", lambda *_: None)
    return {"repetition_detection": kind(size, 1, 5000)}


def _streamed(**options: Any) -> Options:
    from vllm.sampling_params import RequestOutputKind

    return {"output_kind": RequestOutputKind.DELTA, **options}


_PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5}
CASES = {
    "none": Case(lambda _: {}, sampler=1),
    "prompt": Case(lambda n: {"prompt": ids(n)}, 2000, 2000),
    "temperature": _random(),
    "top_k": Case(lambda n: {"temperature": 0.7, "top_k": n}, sampler=20),
    "top_p": _random(top_p=0.9),
    "min_p": _random(min_p=0.1),
    "seed": _random(seed=1),
    "n": Case(lambda n: {"temperature": 0.7, "n": n}, 4, 0),
    "penalties": Case(lambda n: {"prompt": ids(max(n, PROMPT)), **_PENALTIES}, sampler=PROMPT),
    "bad_words": Case(lambda n: {"bad_words": _words(n)}, 6, 6, 6),
    "many_bad_words": Case(lambda n: {"bad_words": _words(n)}, 200, 0),
    "allowed_token_ids": Case(lambda n: {"allowed_token_ids": ids(n)}, 100, 100, 100),
    "many_allowed_ids": Case(lambda n: {"allowed_token_ids": ids(n)}, 15_000, 0),
    "logit_bias": Case(lambda n: {"logit_bias": dict.fromkeys(ids(n), 1.0)}, 100, 100, 100),
    "large_bias": Case(lambda n: {"logit_bias": dict.fromkeys(ids(n), 1.0)}, 10_000, 0),
    "min_tokens": Case(_stops, 10, 10, 100),
    "many_stop_ids": Case(_stops, 100, 100),
    "min_tokens_and_grammar": Case(lambda n: _stops(n) | _any_text(), 10, 10, 100),
    "stop_token_ids": Case(lambda n: {"stop_token_ids": ids(n)}, 10, 10),
    "stop": Case(lambda n: {"stop": _words(n)}, 4, 4),
    "logprobs": Case(lambda n: {"logprobs": n}, 2, 2, 2),
    "flat_logprobs": Case(lambda n: {"logprobs": n, "flat_logprobs": True}, 2, 2),
    "logprob_token_ids": Case(lambda n: {"logprob_token_ids": ids(n)}, 2, 2, 2),
    "prompt_logprobs": Case(lambda n: {"prompt_logprobs": n}, 2, 0),
    "prompt_logprob_start": Case(lambda _: {"prompt_logprobs": 2, "prompt_logprob_start": 9}, 1, 0),
    "prompt_logprob_token_ids": Case(
        lambda n: {"prompt_logprob_token_ids": np.array([ids(n)] * (PROMPT - 1))}, 2, 0
    ),
    "thinking_token_budget": Case(
        lambda n: {"prompt": [THINK, *ids(n)], "thinking_token_budget": 2 * n}, 1000, 1000, 1000
    ),
    "spent_thinking_budget": Case(
        lambda n: {"prompt": [THINK, *ids(n)], "thinking_token_budget": 1}, 0, 0, 1000
    ),
    "trace_decode_token_ids": Case(lambda n: {"trace_decode_token_ids": ids(n)}, 1000, 1000, 1000),
    "regex": Case(lambda _: _any_text()),
    "new_regex": Case(lambda _: _grammar("regex", lambda: f"{next(_serials)}[a-z]{{3}}"), 1, 0),
    "choice": Case(lambda n: _grammar("choice", _words(n)), 4, 0),
    "new_choice": Case(lambda n: _grammar("choice", partial(_new, _words(n))), 4, 0),
    "schema": Case(_schema, 4, 0),
    "new_schema": Case(lambda n: _schema(n, is_new=True), 4, 0),
    # xgrammar would ignore a length beside a pattern, so the package gives these to guidance.
    "moved_schema": Case(lambda n: _schema(n, maxLength=9), 4, 0),
    "new_moved_schema": Case(lambda n: _schema(n, is_new=True, maxLength=9), 4, 0),
    "grammar_after_thought": Case(lambda n: {"prompt": [THINK, *ids(n)], **_any_text()}, 0, 1600),
    "repetition_detection": Case(_repetitions, 4, 4),
    "extra_args": Case(lambda n: {"extra_args": dict.fromkeys(_words(n), 1)}, 4, 4),
    "output_kind": Case(lambda _: _streamed(), 0),
    "stream_interval": Case(lambda _: _streamed(stream_interval=4), 0),
    "include_stop_str_in_output": _set(stop=_words(3), include_stop_str_in_output=True),
    "output_text_buffer_length": _set(output_text_buffer_length=8),
    "max_tokens": _set(max_tokens=None),
    "ignore_eos": _set(ignore_eos=True),
    "detokenize": _set(detokenize=False),
    "special_tokens": _set(skip_special_tokens=False, spaces_between_special_tokens=False),
    "skip_clone": _set(skip_clone=False),
    "skip_reading_prefix_cache": _set(skip_reading_prefix_cache=True),
    "routed_experts_prompt_start": _set(routed_experts_prompt_start=9),
    "watermarking": _set(watermarking=False),
    "truncate_prompt_tokens": _set(truncate_prompt_tokens=100),
    "logits_processors": _set(logits_processors=[]),
}


def fields_of(case: Case) -> set[str]:
    return case.options(1).keys() - {"prompt"}


def of_this_release() -> dict[str, Case]:
    from vllm import SamplingParams

    fields = set(SamplingParams.__struct_fields__)
    return {name: case for name, case in CASES.items() if fields_of(case) <= fields}
