"""Gives vllm-ascend's V1 batch a holder of thinking budgets, which it sets to None."""

from collections.abc import Sequence
from importlib import import_module
from itertools import accumulate
from typing import Any

from torch import Tensor

from ascend_patches.features.thinking.ops import Budget, Markers, force
from ascend_patches.harness.runners import holds


class _Holder:
    """Has the methods of vLLM's `ThinkingBudgetStateHolder` that the batch and the samplers call.

    vLLM's own miscounts beside draft tokens, and gives a budget to the wrong request after a swap.
    """

    def __init__(self, markers: Markers) -> None:
        # Under the name that vLLM's has, where the step looks for the rows to edit.
        self._markers, self._state = markers, dict[int, Budget]()

    def has_tracked_requests(self) -> bool:
        return bool(self._state)

    def sync_batch(self, batch_update: Any) -> None:
        from vllm.v1.sample.logits_processor.builtin import process_dict_updates

        process_dict_updates(self._state, batch_update, self._budget_of)

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        """Each budget reads its request's output for itself."""

    def apply_to_logits(
        self, logits: Tensor, predict_bonus_token: bool, spec_token_ids: Sequence[list[int]]
    ) -> Tensor:
        budgets, drafts = self._state.items(), spec_token_ids
        if predict_bonus_token or not any(drafts):
            due = {row: budget.due_after(drafts[row]) for row, budget in budgets}
        else:
            starts = [0, *accumulate(map(len, drafts))]
            due = {
                starts[request] + depth: budget.due_after(drafts[request][:depth])
                for request, budget in budgets
                for depth in range(len(drafts[request]))
            }
        force(logits, due)
        return logits

    def _budget_of(self, params: Any, prompt: list[int] | None, output: list[int]) -> Budget | None:
        limit = params.thinking_token_budget
        # Before 0.23 vLLM passes on -1, which means no limit.
        unlimited = limit is None or limit < 0
        return None if unlimited else Budget(limit, prompt or (), output, self._markers)


def add_request(original: Any, self: Any, request: Any) -> Any:
    holder, params = self.thinking_budget_state_holder, request.sampling_params
    if params and params.thinking_token_budget is not None and not isinstance(holder, _Holder):
        self.thinking_budget_state_holder = _Holder(_markers())
    return original(self, request)


def list_outputs(original: Any, self: Any) -> Any:
    """Async scheduling fills in only listed outputs, and vLLM 0.21 has this test backwards."""
    metadata, holder = original(self), self.thinking_budget_state_holder
    if isinstance(holder, _Holder) and holder.has_tracked_requests():
        metadata.output_token_ids = self.req_output_token_ids
    return metadata


def process_drafts(
    original: Any, self: Any, logits: Tensor, sampling_metadata: Any, metadata: Any
) -> Tensor:
    """vllm-ascend's override leaves the holder out."""
    logits = original(self, logits, sampling_metadata, metadata)
    holder = sampling_metadata.thinking_budget_state_holder
    if isinstance(holder, _Holder) and holder.has_tracked_requests() and len(logits):
        holder.apply_to_logits(logits, False, sampling_metadata.spec_token_ids)
    return logits


def _markers() -> Markers:
    owner, name = place_of_the_config()
    return Markers.of(getattr(owner, name).reasoning_config)


def place_of_the_config() -> tuple[Any, str]:
    """Where vllm-ascend keeps vLLM's configuration: an object, and a name."""
    ascend_config = import_module("vllm_ascend.ascend_config")
    if holds("ascend_config_holds_vllms"):
        return ascend_config.get_ascend_config(), "vllm_config"
    return ascend_config, "_INIT_VLLM_CONFIG"
