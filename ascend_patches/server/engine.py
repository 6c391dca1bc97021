"""The engine core, which alone reaches every rank on every node, and does so between steps."""

import json
import logging
import sys
from collections.abc import Callable
from concurrent.futures import Future, TimeoutError
from typing import Any

from ascend_patches.errors import summarise
from ascend_patches.server import control
from ascend_patches.server.control import Message

# The name under which a front end calls for the ranks' reports.
REPORTS = "ascend_patches_reports"
_OUR_REQUEST = object()


def offer_reports(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    # As text: a value that vLLM cannot encode would end the thread that sends all of its outputs.
    setattr(self, REPORTS, lambda: json.dumps(_ask_ranks(self, "report")))
    return original(self, *args, **kwargs)


def take_orders(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    def obey(order: Message) -> Message:
        answer: Future[Message] = Future()
        self.input_queue.put_nowait((_OUR_REQUEST, (order, answer)))
        try:
            return answer.result(control.ANSWER_SECONDS - 10)
        except TimeoutError:
            if answer.cancel():
                return {"refusal": "its engine is busy, and nothing was changed. Try again"}
            return answer.result()

    control.listen(obey)
    return original(self, *args, **kwargs)


def handle_request(original: Any, self: Any, request_type: Any, request: Any) -> Any:
    if request_type is not _OUR_REQUEST:
        return original(self, request_type, request)
    order, answer = request
    if answer.set_running_or_notify_cancel():
        try:
            answer.set_result(_switch(self, str(order["id"]), bool(order["enable"])))
        except Exception as error:
            answer.set_result({"refusal": summarise(error)})
    return None


def _switch(core: Any, patch_id: str, enable: bool) -> Message:
    """Every rank is asked first, so that all of them switch or none does."""
    # Ray's compiled graph runs a step apart from other calls, so nothing orders the two.
    if getattr(core.model_executor, "forward_dag", None) and core.batch_queue:
        return {"refusal": "its Ray executor has steps under way. Try again when it is idle"}
    for rank, objection in enumerate(_ask_ranks(core, "objection", patch_id, enable)):
        if objection != "":
            return {"refusal": objection or f"rank {rank} does not answer, or runs unpatched"}
    states = _ask_ranks(core, "switch", patch_id, enable)
    if None in states:
        _ask_ranks(core, "switch", patch_id, not enable)
        return {"refusal": f"rank {states.index(None)} failed to switch. Its log says why"}
    return {"states": states}


def _ask_ranks(core: Any, question: str, *arguments: Any) -> list[Any]:
    """A rank that cannot answer gives None: an error would put vLLM's replies out of order."""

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

    return list(core.collective_rpc(ask))
