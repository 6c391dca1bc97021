"""A prompt's first token has no logprobs, so vLLM overlooks it if it is a part of a character."""

import functools
from typing import Any

import torch

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def from_new_request(original: Any, cls: Any, tokenizer: Any, request: Any) -> Any:
    scores = original(cls, tokenizer, request)
    if scores.prompt_logprobs is not None and scores.tokenizer and request.prompt_token_ids:
        first = request.prompt_token_ids[0]
        if scores.tokenizer.decode([first]).endswith(_UNFINISHED):
            scores._update_prompt_logprobs = functools.partial(_update_after, first, scores)
    return scores


def _update_after(first: int, scores: Any, tensors: Any) -> None:
    """Give that token a row while the others are named, so that it counts as their context."""
    ids, logprobs, ranks = (torch.cat([each[:1], each]) for each in tensors[:3])
    ids[:1] = first
    del scores._update_prompt_logprobs
    scores._update_prompt_logprobs(type(tensors)(ids, logprobs, ranks, *tensors[3:]))
    rows = scores.prompt_logprobs
    scores.prompt_logprobs = type(rows)()
    scores.prompt_logprobs.extend(row for place, row in enumerate(rows) if place != 1)


def create_logprobs(
    original: Any, self: Any, token_ids: Any, top_logprobs: Any, *args: Any, **kwargs: Any
) -> Any:
    """With `echo`. As for any other token, its text goes to the one that completes the character."""
    result = original(self, token_ids, top_logprobs, *args, **kwargs)
    if (
        result.tokens
        and result.token_logprobs[0] is None
        and result.tokens[0].endswith(_UNFINISHED)
    ):
        lost, result.tokens[0] = len(result.tokens[0]), ""
        result.text_offset[1:] = [offset - lost for offset in result.text_offset[1:]]
    return result
