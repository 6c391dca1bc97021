"""vllm-ascend's last stage sends its tokens to stages that have drawn them, and do not listen."""

from typing import Any

from torch import Tensor


def send_tokens(original: Any, self: Any, sampled_token_ids: Tensor) -> None:
    if not self.broadcast_pp_output:  # with it, the other stages have had the logits
        original(self, sampled_token_ids)
