"""vllm-ascend holds such a request back, but lets it go at any output, even an earlier chunk's."""

from typing import Any

from ascend_patches.core import runtime


def step(original: Any, self: Any) -> Any:
    """Hold it again while a step of its own is under way. That step's output lets it go."""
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
