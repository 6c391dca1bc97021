"""Releases in which an early stage loses tokens of a prompt under async scheduling."""

from typing import Any

from ascend_patches.core import runtime


def schedule_synchronously(original: Any, self: Any) -> None:
    """The scheduler then sends each stage its tokens, and the stages still overlap."""
    scheduling = self.scheduler_config
    if self.parallel_config.pipeline_parallel_size > 1 and scheduling.async_scheduling is not False:
        runtime.logger.warning(
            "ascend_patches: async scheduling is off, since with pipeline stages it gives wrong "
            "answers on this release. vllm-ascend 0.23 can have both."
        )
        runtime.count_call("v1_pipeline_chunks")
        scheduling.async_scheduling = False
    original(self)
