"""The engine core, which alone reaches every rank on every node, and does so between steps."""

import logging
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from typing import Any

from ascend_patches.core.registry.records import toggle_of
from ascend_patches.errors import PatchError, summarise
from ascend_patches.server import control
from ascend_patches.server.control import Message

_OUR_REQUEST = object()
# Set by each request that the engine gets, so that an idle one can leave its ranks asleep.
has_been_used = threading.Event()


def between_steps(core: Any, task: Callable[[], Any]) -> Future[Any]:
    """Give the engine's own thread a task. A PatchError from it stops the engine."""
    outcome: Future[Any] = Future()
    core.input_queue.put_nowait((_OUR_REQUEST, (task, outcome)))
    return outcome


def handle_request(original: Any, self: Any, request_type: Any, request: Any) -> Any:
    if request_type is not _OUR_REQUEST:
        if not has_been_used.is_set():  # to set it takes a lock
            has_been_used.set()
        return original(self, request_type, request)
    task, outcome = request
    try:
        outcome.set_result(task())
    except Exception as error:
        # A fault-tolerant engine survives the stop, and the next round must raise it again.
        outcome.set_exception(error)
        if isinstance(error, PatchError):
            raise
    return None


def ask_ranks(core: Any, question: str, *arguments: Any, wait: bool = True) -> Any:
    """Return each rank's answer from `server.rank`, or without `wait`, a future of those.

    A rank that cannot answer gives None: an error would put vLLM's replies out of order.
    """

    # Nested, so that it is sent whole to a node that may lack this package.
    def ask(worker: object) -> Any:
        try:
            process = sys.modules.get("ascend_patches.patching.process")
            if process and process.manager().is_active():
                rank = __import__("ascend_patches.server.rank", fromlist=[question])
                answer: Callable[..., Any] = getattr(rank, question)
                return answer(*arguments)
        except Exception as error:
            logging.getLogger("vllm.ascend_patches").error(
                "ascend_patches: this rank's %s failed: %r. Please report it.", question, error
            )
        return None

    return core.model_executor.collective_rpc(ask, non_block=not wait)


def can_order(core: Any) -> bool:
    """Ray's compiled graph runs a step apart from other calls, so nothing orders the two."""
    return not (getattr(core.model_executor, "forward_dag", None) and core.batch_queue)


def take_orders(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    def obey(order: Message, commit: Callable[[], object]) -> Message:
        try:
            switch = partial(_switch, self, str(order["id"]), bool(order["enable"]), commit)
            return dict(between_steps(self, switch).result())
        except Exception as error:
            return {"refusal": summarise(error)}

    control.listen(obey)
    return original(self, *args, **kwargs)


def refuse_orders(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """An engine in its caller's process has no loop, but `disable` must not pass it by unseen."""
    original(self, *args, **kwargs)
    _refuse_orders()


@cache
def _refuse_orders() -> None:
    def refuse(order: Message, commit: object) -> Message:
        toggle = toggle_of(str(order.get("id")))
        cure = f"Unset {toggle}" if order.get("enable") else f"Set {toggle}=0"
        return {
            "refusal": f"it runs in its caller's process, and takes no orders. {cure}, and restart"
        }

    control.listen(refuse)


def _switch(core: Any, patch_id: str, enable: bool, commit: Callable[[], object]) -> Message:
    """Every rank is asked first, so that all of them switch or none does."""
    if not can_order(core):
        return {"refusal": "its Ray executor has steps under way. Try again when it is idle"}
    for rank, objection in enumerate(ask_ranks(core, "objection", patch_id, enable)):
        if objection != "":
            return {"refusal": objection or f"rank {rank} does not answer, or runs unpatched"}
    commit()
    has_been_used.set()
    states = ask_ranks(core, "switch", patch_id, enable)
    if None in states:
        ask_ranks(core, "switch", patch_id, not enable)
        return {"refusal": f"rank {states.index(None)} failed to switch. Its log says why"}
    return {"states": states}
