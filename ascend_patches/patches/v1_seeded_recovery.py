"""Draws no recovery noise from the generator of a request that has no drafts."""

import copy
from collections.abc import Callable
from typing import Any


def sample_recovered_tokens(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _, num_draft_tokens, _, _, _, _, metadata, *rest = args
    drafting = {row: g for row, g in metadata.generators.items() if num_draft_tokens[row]}
    if len(drafting) < len(metadata.generators):
        metadata = copy.copy(metadata)
        metadata.generators = drafting
    return original(*args[:6], metadata, *rest, **kwargs)


def method(original: Callable[..., Any], sampler: Any, *args: Any, **kwargs: Any) -> Any:
    """The 310P's rejection sampler has the same function as a method."""
    return sample_recovered_tokens(original.__get__(sampler), *args, **kwargs)
