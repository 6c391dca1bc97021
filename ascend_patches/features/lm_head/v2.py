"""The V2 runner has a worker that scores its prompts, just before it drafts."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor
from vllm_ascend.utils import lmhead_tp_enable

from ascend_patches.features.lm_head import turns
from ascend_patches.harness.replacing import replaced
from ascend_patches.patching.overrides import also_on_overrides

# In the order of a step. The older releases have only the first.
_SCORERS = ("compute_prompt_logprobs", "compute_prompt_token_id_logprobs")


@also_on_overrides
def sample_tokens(original: Any, self: Any, grammar_output: Any) -> Any:
    worker = self.prompt_logprobs_worker
    if worker is None or not lmhead_tp_enable():
        return original(self, grammar_output)
    names = [name for name in _SCORERS if hasattr(worker, name)]

    def score(name: str, head: turns.Head, hidden_states: Tensor, *args: Any) -> Any:
        scores = getattr(worker, name)(partial(turns.logits_for_us, head), hidden_states, *args)
        if name == names[-1]:
            turns.help_the_others(head, hidden_states)
        return scores

    # From 0.30, the runner raises an error if it sees that the worker has a request.
    in_turns = SimpleNamespace(
        uses_prompt_logprobs=np.zeros(0), **{name: partial(score, name) for name in names}
    )
    with replaced(self, "prompt_logprobs_worker", in_turns):
        return original(self, grammar_output)
