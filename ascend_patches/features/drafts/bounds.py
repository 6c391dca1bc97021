"""Two places where vllm-ascend's V1 step with draft tokens does not fit its tensors."""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad

# In int32s. The view stays aligned to 64 bytes, so Triton compiles no new form of a kernel.
_MARGIN = 16


def add_margin(original: Any, self: Any) -> None:
    """The kernels read the count before the first request's, and only then discard it."""
    original(self)
    self.cu_num_draft_tokens = pad(self.cu_num_draft_tokens, (_MARGIN, 0))[_MARGIN:]


def trim_noise(original: Any, self: Any, logits: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`enable_async_exponential` draws for every row, and the bonus tokens need one a request."""
    if hasattr(self, "q"):
        self.q = self.q[: len(logits)]
    return original(self, logits, *args, **kwargs)
