"""A request waits for its last token wherever the first stage learns it from the scheduler."""

from functools import partial
from typing import Any

from ascend_patches.core import runtime
from ascend_patches.features.scheduling.early_results import finish_steps


def step(original: Any, self: Any) -> Any:
    """vllm-ascend holds it back, but lets it go at any output, even an earlier chunk's.

    Hold it again while a step of its own is under way. That step's output lets it go.
    """
    # Late: this module patches the engine's, so it may be half loaded as we bind.
    from vllm_ascend.patch.platform import patch_pp_mtp

    scheduler = self.scheduler
    if patch_pp_mtp._use_pp_ipc_runtime_patch(scheduler.vllm_config, scheduler.use_pp):
        runtime.count_call("v1_pipeline_chunks")
        for _, under_way, _ in self.batch_queue:
            for name in under_way.num_scheduled_tokens:
                request = scheduler.requests.get(name)
                if request is not None and not request.is_prefill_chunk:
                    request.next_decode_eligible_step = patch_pp_mtp._PP_IN_FLIGHT_STEP
    return original(self)


def step_after_missed_results(original: Any, self: Any) -> Any:
    """A worker keeps only the last step's tokens, so one who missed that step needs its result."""
    queue, scheduler = self.batch_queue, self.scheduler
    if len(queue) > 1:
        runtime.count_call("v1_pipeline_chunks")
        finish_steps(queue, scheduler, partial(_none_lacks_a_token, queue, scheduler.requests))
    return original(self)


def _none_lacks_a_token(queue: Any, requests: dict[str, Any]) -> bool:
    newest, *older = (step.num_scheduled_tokens.keys() for _, step, _ in queue)
    return not any(
        # One whose last token is under way has no further step. It must not hold up the others.
        0 < request.num_output_placeholders < request.max_tokens - request.num_output_tokens
        for names in older
        for name in names - newest
        if (request := requests.get(name))
    )
