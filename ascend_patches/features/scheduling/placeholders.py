"""The scheduler writes -1 for a draft token that it does not know. Some are never filled in."""

from typing import Any

import numpy as np
from torch import Tensor

from ascend_patches.device.tensors import upload


def hide_from_model(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """The sampler now has its copy of the draft tokens. Any real token will do for the model."""
    metadata = original(self, *args, **kwargs)
    self.input_ids.gpu.clamp_(min=0)
    return metadata


def rejection_sample(
    original: Any, draft_token_ids: Tensor, num_draft_tokens: list[int], *args: Any, **kwargs: Any
) -> Any:
    """Test token 0 in its place, and keep nothing after it.

    Whichever token is tested, the one that comes out there has the model's own distribution.
    """
    if args[5].all_greedy:  # no best token equals -1
        return original(draft_token_ids, num_draft_tokens, *args, **kwargs)
    tokens = original(draft_token_ids.clamp(min=0), num_draft_tokens, *args, **kwargs)
    firsts = np.cumsum([0, *num_draft_tokens[:-1]])
    # A place past a request's own draft tokens can only clear what is already clear.
    places = np.minimum(firsts[:, None] + np.arange(tokens.shape[1] - 1), len(draft_token_ids) - 1)
    is_unknown = draft_token_ids[upload(places, tokens.device)] < 0
    tokens[:, 1:].masked_fill_(is_unknown.float().cumsum(1) > 0, -1)
    return tokens
