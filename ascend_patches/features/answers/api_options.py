"""Fields of the completions and chat routes, on their way to `SamplingParams`."""

import functools
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from ascend_patches.core import runtime

_PENALTIES = ("presence_penalty", "frequency_penalty")
_DEFAULT_MAX_TOKENS = 16  # of the completions route, as in OpenAI's API


def create_completion(original: Any, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    if request.max_tokens is None:
        request.max_tokens = _DEFAULT_MAX_TOKENS
    return original(self, request, *args, **kwargs)


def get_diff_sampling_param(original: Any, self: Any) -> dict[str, Any]:
    """The server's defaults for each request."""
    of_the_model = {} if self.generation_config == "vllm" else self.try_get_generation_config()
    given = of_the_model | self.override_generation_config
    penalties = {name: given[name] for name in _PENALTIES if given.get(name) is not None}
    return {**original(self), **penalties}


def with_every_field(original: Callable[..., Any]) -> Callable[..., Any]:
    """Not a `wrap`, which would log and count a client's bad value as an error of the patch."""

    @functools.wraps(original)
    def to_sampling_params(self: Any, *args: Any, **kwargs: Any) -> Any:
        runtime.count_call("api_options")
        # The defaults are the last parameter, after one or two others.
        defaults = kwargs.get("default_sampling_params", args[-1] if args[1:] else None) or {}
        for name in _PENALTIES:
            if name in defaults and not _sets(self, name):
                setattr(self, name, defaults[name])
        if self.logprobs is True and self.top_logprobs is None:
            self.top_logprobs = 0
        params = original(self, *args, **kwargs)
        if (words := _unknown_field(self, "bad_words")) is not None:
            if not isinstance(words, list) or not all(isinstance(w, str) and w for w in words):
                raise ValueError("bad_words must be a list of strings, none of them empty.")
            params.bad_words = words
        return params

    return to_sampling_params


def _sets(request: BaseModel, name: str) -> bool:
    return name in request.model_fields_set and getattr(request, name) is not None


def _unknown_field(request: BaseModel, name: str) -> object:
    return (request.model_extra or {}).get(name)
