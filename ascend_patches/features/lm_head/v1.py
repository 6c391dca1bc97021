"""The V1 runner scores its prompts, one call of the head for each, just before it drafts."""

from functools import partial
from typing import Any

from torch import Tensor
from vllm_ascend.utils import lmhead_tp_enable

from ascend_patches.features.lm_head import turns
from ascend_patches.harness.replacing import replaced


def score_prompts(original: Any, self: Any, hidden_states: Tensor, *args: Any) -> Any:
    if not lmhead_tp_enable():
        return original(self, hidden_states, *args)
    head = self.model.compute_logits
    with replaced(self.model, "compute_logits", partial(turns.logits_for_us, head)):
        scores = original(self, hidden_states, *args)
    turns.help_the_others(head, hidden_states)
    return scores


def dummy_run(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """An idle drafter sizes its batch by the busiest replica's tokens, even a long prompt's."""
    draft = getattr(getattr(self, "drafter", None), "_runnable", None)
    if draft is None or not lmhead_tp_enable():
        return turns.dummy_run(original, self, *args, **kwargs)

    def within_the_heads_rows(**named: Any) -> Any:
        rows, most = named.get("token_indices_to_sample", ()), self.max_num_reqs
        if len(rows) > most * self.uniform_decode_query_len:
            each = len(rows) // named["batch_size"]
            named |= {"batch_size": most, "token_indices_to_sample": rows[: most * each]}
        return draft(**named)

    with replaced(self.drafter, "_runnable", within_the_heads_rows):
        return turns.dummy_run(original, self, *args, **kwargs)
