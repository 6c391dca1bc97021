"""vllm-ascend's batch-job scheduler, which groups requests by a job's name in their ids."""

import copy
import math
from typing import Any


def scheduler_class(original: Any, self: Any) -> Any:
    base = original(self)
    if "BatchJobAwareScheduler" not in (each.__name__ for each in base.__mro__):
        return base

    def start(scheduler: Any, *args: Any, **kwargs: Any) -> None:
        base.__init__(scheduler, *args, **kwargs)
        _serve_every_job(scheduler.waiting, scheduler._job_decode_estimator)
        _forget_removed_requests(scheduler.waiting)
        # With nothing running, no block comes free, so a reserve would block the queue for ever.
        reserve = scheduler._block_reserver.predict
        scheduler._block_reserver.predict = lambda: reserve() if scheduler.running else 0

    return type(base.__name__, (base,), {"__init__": start})


def _serve_every_job(queue: Any, estimator: Any) -> None:
    """One job too many raises an error in the engine, and the estimator never forgets a job."""
    most, jobs, observe = estimator._config.max_jobs, estimator._job_stats, estimator.observe
    queue._config = estimator._config = copy.copy(queue._config)
    queue._config.max_jobs = math.inf

    def observe_and_forget_the_oldest(job_name: str, decode_len: int) -> None:
        observe(job_name, decode_len)
        if 0 < most < len(jobs):
            del jobs[next(iter(jobs))]

    estimator.observe = observe_and_forget_the_oldest


def _forget_removed_requests(queue: Any) -> None:
    """The queue would still offer an aborted request that it had offered before."""
    remove = queue.remove_request

    def remove_request(request: Any) -> None:
        remove(request)
        if queue._peeked is request:
            queue._peeked = None

    queue.remove_request = remove_request
