"""The prompt's tokens that have no logprobs: the first, and all after an early abort.

vLLM overlooks the first if it is a part of a character.
"""

import copy
import functools
from typing import Any

import torch

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def from_new_request(original: Any, cls: Any, tokenizer: Any, request: Any) -> Any:
    scores = original(cls, tokenizer, request)
    if scores.prompt_logprobs is not None and scores.tokenizer and request.prompt_token_ids:
        first = request.prompt_token_ids[0]
        if scores.tokenizer.decode([first]).endswith(_UNFINISHED):
            scores.__class__ = _starting_with(first, cls)  # the object may have only slots
    return scores


@functools.cache
def _starting_with(first: int, base: Any) -> type:
    def update(self: Any, tensors: Any) -> None:
        """Give that token a row while the others are named, so that it counts as their context."""
        ids, logprobs, ranks = (torch.cat([each[:1], each]) for each in tensors[:3])
        ids[:1] = first
        self.__class__ = base
        self._update_prompt_logprobs(type(tensors)(ids, logprobs, ranks, *tensors[3:]))
        rows, self.prompt_logprobs = self.prompt_logprobs, type(self.prompt_logprobs)()
        self.prompt_logprobs.extend(row for place, row in enumerate(rows) if place != 1)

    return type(base.__name__, (base,), {"__slots__": (), "_update_prompt_logprobs": update})


def completion_stream(original: Any, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    return original(_echoing(self) if request.echo else self, request, *args, **kwargs)


def completion(original: Any, self: Any, results: Any, request: Any, *args: Any, **kw: Any) -> Any:
    return original(_echoing(self) if request.echo else self, results, request, *args, **kw)


def _echoing(route: Any) -> Any:
    def create_logprobs(token_ids: Any, top_logprobs: Any, **rest: Any) -> Any:
        rows = [*top_logprobs, *[None] * (len(token_ids) - len(top_logprobs))]
        result = route._create_completion_logprobs(token_ids=token_ids, top_logprobs=rows, **rest)
        tokens = result.tokens
        if tokens and result.token_logprobs[0] is None and tokens[0].endswith(_UNFINISHED):
            lost, tokens[0] = len(tokens[0]), ""  # its text goes to the one that completes it
            result.text_offset[1:] = [offset - lost for offset in result.text_offset[1:]]
        return result

    for_this_request = copy.copy(route)
    for_this_request._create_completion_logprobs = create_logprobs
    return for_this_request
