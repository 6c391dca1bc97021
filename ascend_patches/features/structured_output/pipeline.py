"""A step's masks need all earlier tokens, and the engine core waits for only one earlier step."""

from functools import partial
from typing import Any

from ascend_patches.features.scheduling.early_results import finish_steps


def step_with_batch_queue(original: Any, self: Any) -> Any:
    scheduler = self.scheduler
    if self.batch_queue_size > 2 and "get_grammar_bitmask" not in vars(scheduler):
        # Both ask the grammars about a step, which is their last argument.
        for name in ("update_draft_token_ids_in_output", "get_grammar_bitmask"):
            setattr(scheduler, name, partial(_after_earlier_tokens, self, getattr(scheduler, name)))
    return original(self)


def _after_earlier_tokens(core: Any, method: Any, *args: Any) -> Any:
    if (step := args[-1]).pending_structured_output_tokens:
        is_enough = partial(_has_earlier_tokens, core.scheduler.requests, step)
        finish_steps(core.batch_queue, core.scheduler, is_enough)
    return method(*args)


def _has_earlier_tokens(requests: dict[str, Any], step: Any) -> bool:
    """Whether each request with a grammar lacks only this step's own tokens."""
    drafts = step.scheduled_spec_decode_tokens
    return all(
        request.num_output_placeholders <= 1 + len(drafts.get(name, ()))
        for name in step.num_scheduled_tokens
        if (request := requests.get(name)) and request.use_structured_output
    )
