"""Before 0.29 the scheduler ends no request that is short of `min_tokens`, whatever the reason."""

import functools
from collections.abc import Callable
from typing import Any

from ascend_patches.core import runtime


def stop_when_it_must(original: Callable[[Any, int], bool]) -> Callable[[Any, int], bool]:
    """Not a `wrap`, which costs more, since this runs for every token."""

    @functools.wraps(original)
    def check_stop(request: Any, max_model_len: int) -> bool:
        params = request.sampling_params
        least = params.min_tokens
        if not least or not (
            request.num_tokens >= max_model_len
            or request.output_token_ids[-1] in params.all_stop_token_ids
        ):
            return original(request, max_model_len)
        runtime.count_call("min_tokens_end")
        params.min_tokens = 0
        try:
            return original(request, max_model_len)
        finally:
            params.min_tokens = least

    return check_stop
