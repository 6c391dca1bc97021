"""That sampler's histories are on the host, so the host says which token must come next."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ascend_patches.features.thinking.ops import Budget, Markers, force
from ascend_patches.patching import kept


class _Script:
    """What one request must say. As in vLLM, a trace outweighs a budget."""

    def __init__(self, params: Any, prompt: list[int], markers: Markers | None) -> None:
        self.output: list[int] = []
        self._trace, limit = params.trace_decode_token_ids or (), params.thinking_token_budget
        self._budget: Budget | None = None
        if markers and limit is not None:
            self._budget = Budget(limit, prompt, self.output, markers)

    def due_after(self, drafts: Sequence[int]) -> int | None:
        if (place := len(self.output) + len(drafts)) < len(self._trace):
            return int(self._trace[place])
        budget: Budget | None = self._budget
        return budget.due_after(drafts) if budget else None


class _Scripts(dict[int, _Script]):
    """By slot."""


def custom_sampler(original: Any, self: Any, sampler: Any) -> Any:
    """It makes the 310P's sampler, and tells it nothing of the reasoning parser."""
    samplers, config = original(self, sampler), self.vllm_config.reasoning_config
    if config and config.reasoning_start_token_ids:
        kept.put(samplers[0], Markers.of(config))
    return samplers


def add_request(original: Any, self: Any, req_idx: int, sampling_params: Any) -> None:
    original(self, req_idx, sampling_params)
    scripts, params, states = kept.of(self, _Scripts), sampling_params, self.req_states
    scripts.pop(req_idx, None)
    if params.trace_decode_token_ids or params.thinking_token_budget is not None:
        prompt = states.all_token_ids.np[req_idx, : states.prompt_len.np[req_idx]]
        scripts[req_idx] = _Script(params, prompt.tolist(), kept.find(self, Markers))


def or_has_a_script(original: Any, self: Any, idx_mapping_np: Any) -> bool:
    """Without this the step skips its processing, and the host does not keep the tokens."""
    return original(self, idx_mapping_np) or bool(_scripts_in(self, idx_mapping_np))


def apply_postprocess(
    original: Any,
    self: Any,
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    idx_mapping_np: Any,
    input_ids: Tensor | None = None,
    expanded_local_pos: Tensor | None = None,
) -> Tensor:
    logits = original(
        self, logits, expanded_idx_mapping, idx_mapping_np, input_ids, expanded_local_pos
    )
    if not (scripts := _scripts_in(self, idx_mapping_np)):
        return logits
    states, slots, inputs = self.req_states, idx_mapping_np.tolist(), []
    for slot, script in scripts.items():
        known = states.prompt_len.np[slot] + len(script.output)
        script.output += states.all_token_ids.np[slot, known : states.total_len.np[slot]].tolist()
    if len(logits) > len(slots) and input_ids is not None:
        # A request's rows are next to each other: its last token's, then its draft tokens'.
        slots, inputs = expanded_idx_mapping.tolist(), input_ids.tolist()
    first_rows = dict[int, int]()
    due = {
        row: scripts[slot].due_after(inputs[first_rows.setdefault(slot, row) + 1 : row + 1])
        for row, slot in enumerate(slots)
        if slot in scripts
    }
    force(logits, due)
    return logits


def _scripts_in(sampler: Any, slots: Any) -> dict[int, _Script]:
    scripts = kept.of(sampler, _Scripts)
    return {slot: scripts[slot] for slot in scripts.keys() & slots.tolist()} if scripts else {}
