"""vllm-ascend masks logits on the host, where xgrammar before 0.1.30 takes rows only as a list."""

from typing import Any

from torch import Tensor

from ascend_patches.core import runtime


class Xgrammar:
    """Takes the module's place in the one vLLM file that applies the mask."""

    def __init__(self, module: Any) -> None:
        """Leave vLLM's lazy module unused: its first use would bind the name again."""

    def apply_token_bitmask_inplace(
        self, logits: Tensor, bitmask: Tensor, indices: Tensor | None = None
    ) -> None:
        import xgrammar

        runtime.count_call("v1_grammar_rows")
        rows = indices.tolist() if indices is not None and indices.is_cpu else indices
        xgrammar.apply_token_bitmask_inplace(logits, bitmask, indices=rows)
