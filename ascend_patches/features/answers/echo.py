"""The prompt's tokens that have no logprobs: the first ones, and all after an early abort.

vLLM overlooks the first ones if they end with a part of a character.
"""

import copy
import functools
from typing import Any

import torch

from ascend_patches.core import runtime

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_MOST_UNFINISHED_TOKENS = 3  # of a character's four bytes


def knowing_the_prompt(original: "classmethod[Any, ..., Any]") -> Any:
    """Every request passes here, and a `wrap` would add 3% to its admission."""
    create = original.__func__

    @functools.wraps(create)
    def from_new_request(cls: Any, tokenizer: Any, request: Any) -> Any:
        if request.sampling_params.prompt_logprobs is None or tokenizer is None:
            return create(cls, tokenizer, request)
        scores = create(_with_a_prompt(cls), tokenizer, request)
        scores._ascend_prompt = request.prompt_token_ids
        return scores

    return classmethod(from_new_request)


@functools.cache
def _with_a_prompt(base: Any) -> type:
    """vLLM's class may have only slots."""

    def update(self: Any, tensors: Any) -> None:
        """Give those tokens rows while the others are named, so that they count as context."""
        runtime.count_call("echoed_prompts")
        prompt, self._ascend_prompt = self._ascend_prompt or [], None
        unscored = len(self.prompt_logprobs)
        before = list(prompt[:unscored][-_MOST_UNFINISHED_TOKENS:])
        if not (before and self.tokenizer.decode(before).endswith(_UNFINISHED)):
            base._update_prompt_logprobs(self, tensors)
            return
        ids, logprobs, ranks = (
            torch.cat([each[:1]] * len(before) + [each]) for each in tensors[:3]
        )
        ids[: len(before)] = torch.tensor(before)[:, None]
        base._update_prompt_logprobs(self, type(tensors)(ids, logprobs, ranks, *tensors[3:]))
        rows, self.prompt_logprobs = self.prompt_logprobs, type(self.prompt_logprobs)()
        lent = range(unscored, unscored + len(before))
        self.prompt_logprobs.extend(row for place, row in enumerate(rows) if place not in lent)

    members = {"__slots__": ("_ascend_prompt",), "_update_prompt_logprobs": update}
    return type(base.__name__, (base,), members)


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
