"""Applies the structured-output mask before vllm-ascend's runner would copy logits to the host."""

from typing import Any

from ascend_patches.features.structured_output import ops
from ascend_patches.patching.overrides import also_on_overrides


@also_on_overrides
def sample_tokens(original: Any, self: Any, grammar_output: Any) -> Any:
    state = self.execute_model_state
    if grammar_output is None or state is None or state.logits is None:
        return original(self, grammar_output)
    drafts = state.scheduler_output.scheduled_spec_decode_tokens
    # Each request has a row for each draft token and one more, in the masks as in the logits.
    masks, end = {}, 0
    for request in grammar_output.structured_output_request_ids:
        start, end = end, end + 1 + len(drafts.get(request, ()))
        masks[request] = range(start, end)
    sources: list[int] = []
    for request in self.input_batch.req_ids:
        sources += masks.get(request) or [-1] * (1 + len(drafts.get(request, ())))
    ops.apply(state.logits, grammar_output.grammar_bitmask, sources)
    return original(self, None)
