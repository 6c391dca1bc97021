"""The engine core's pause, sleep and cache reset."""

from typing import Any

from ascend_patches.features.scheduling.early_results import finish_steps


def reset_prefix_cache(
    original: Any, self: Any, reset_running_requests: bool = False, reset_connector: bool = False
) -> Any:
    """With no step under way, the scheduler has no result to tell apart and throw away."""
    if not reset_running_requests:
        return original(self, reset_running_requests, reset_connector)
    finish_steps(self.batch_queue or [], self.scheduler)
    restarted = list(self.scheduler.running)
    try:
        return original(self, reset_running_requests, reset_connector)
    finally:
        for request in restarted:
            request.discard_latest_async_tokens = False  # before 0.22, it is set in any case


def wake_up(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Resume only when all memory is back. To pause again would be too late for other ranks."""
    resume = self.resume_scheduler
    self.resume_scheduler = lambda: None if self.model_executor.is_sleeping else resume()
    try:
        return original(self, *args, **kwargs)
    finally:
        del self.resume_scheduler


def schedule_dynamic_batch(original: Any, self: Any) -> Any:
    """This scheduler knows no pause, so the one that it extends serves during a pause."""
    if not self._pause_state:
        return original(self)
    from vllm_ascend.core.scheduler_dynamic_batch import SchedulerDynamicBatch

    return super(SchedulerDynamicBatch, self).schedule()
