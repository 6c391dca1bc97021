"""Gives the scheduler the results of steps that are still in the engine core's queue."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass(frozen=True)
class _Taken:
    """In place of a step's result that the scheduler already has: what the clients are to get."""

    outputs: Any


def finish_steps(queue: Any, scheduler: Any, is_enough: Callable[[], bool] = lambda: False) -> None:
    """The steps stay in the queue, so the engine sends their tokens in order, as it always does."""
    if "update_from_output" not in vars(scheduler):
        scheduler.update_from_output = partial(_update_once, scheduler.update_from_output)
    for place in reversed(range(len(queue))):
        if is_enough():
            return
        future, step, *rest = queue[place]
        if (result := future.result()) is None:
            return  # the step failed, and the engine will say why
        taken: Future[_Taken] = Future()
        taken.set_result(_Taken(scheduler.update_from_output(step, result)))
        queue[place] = (taken, step, *rest)


def _update_once(update: Any, step: Any, result: Any) -> Any:
    return result.outputs if isinstance(result, _Taken) else update(step, result)
