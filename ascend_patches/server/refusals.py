"""Keeps the requests that need a lost fix from the release's code, which is known to be wrong.

A front end refuses them with status 400. The engine ends any that come all the same: they were
under way, or the front end has yet to hear, or it is not vLLM's Python one.
"""

import asyncio
import functools
import json
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ascend_patches.core import runtime
from ascend_patches.features.request_checks import front_end, rules, support
from ascend_patches.features.request_checks.errors import refuse
from ascend_patches.patching import kept, process
from ascend_patches.server import engine

Function = Callable[..., Any]
# The name under which a front end asks its engines which fixes they have lost.
LOST = "ascend_patches_lost"
_FRESH_SECONDS = 5.0


def errors_in(params: Any, lost: Collection[str]) -> Iterator[tuple[str, str]]:
    for patch in process.manager().patches:
        for option in patch.options if patch.id in lost else ():
            names = [name.strip() for name in option.split("&&")]
            if all(support.uses(params, name) for name in names):
                cause = f"this server has lost the fix {patch.id}, so the answer could be wrong"
                cure = "Leave it out, or ask the operator to run `ascend-patches status --live`"
                yield " with ".join(names), f"cannot be served: {cause}. {cure}"


@dataclass
class _Inquiry:
    """A front end's last question. Only the first is waited for, so no request waits for a step."""

    due: float = 0.0
    has_heard: bool = False
    # Not the process's, since it may run several engines.
    lost: set[str] = field(default_factory=set)
    tasks: list[asyncio.Future[None]] = field(default_factory=list)

    def is_due(self) -> bool:
        if is_due := time.monotonic() >= self.due:
            self.due = time.monotonic() + _FRESH_SECONDS
        return is_due

    def give_up(self) -> None:
        """The engine has died, or runs without our hooks. Then it has stopped for any lost fix."""
        self.due = float("inf")


def in_async_front_end(original: Function) -> Function:
    async def ask(client: Any) -> None:
        try:
            for one in list(client.core_engines):
                lost = await client._call_utility_async(LOST, engine=one)
                kept.of(client, _Inquiry).lost.update(json.loads(lost))
        except Exception:
            kept.of(client, _Inquiry).give_up()

    async def add_if_served(
        self: Any, request_id: str, prompt: Any, params: Any, *a: Any, **k: Any
    ) -> Any:
        inquiry = kept.of(self.engine_core, _Inquiry)
        if inquiry.is_due() and all(task.done() for task in inquiry.tasks):
            inquiry.tasks[1:] = [asyncio.ensure_future(ask(self.engine_core))]
        if not inquiry.tasks[0].done():
            # vLLM's client fails on the answer to a cancelled call.
            await asyncio.shield(inquiry.tasks[0])
        inquiry.has_heard = True
        refuse(errors_in(params, inquiry.lost))
        return await original(self, request_id, prompt, params, *a, **k)

    @functools.wraps(original)
    def add_request(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Nearly every request has nothing to wait for, and gets vLLM's own coroutine."""
        inquiry = kept.find(self.engine_core, _Inquiry)
        if inquiry and inquiry.has_heard and not inquiry.lost and time.monotonic() < inquiry.due:
            return original(self, *args, **kwargs)
        return add_if_served(self, *args, **kwargs)

    return add_request


def in_front_end(original: Function) -> Function:
    @functools.wraps(original)
    def add_request(self: Any, request_id: str, prompt: Any, params: Any, *a: Any, **k: Any) -> Any:
        client = self.engine_core
        inquiry = kept.of(client, _Inquiry)
        if inquiry.is_due():
            try:
                if core := getattr(client, "engine_core", None):  # it is in this process
                    for lost in filter(None, engine.ask_ranks(core, "lost_fixes")):
                        inquiry.lost.update(lost)
                else:
                    inquiry.lost.update(json.loads(client.call_utility(LOST)))
            except Exception:
                inquiry.give_up()
        if inquiry.lost:
            refuse(errors_in(params, inquiry.lost))
        return original(self, request_id, prompt, params, *a, **k)

    return add_request


def in_http_server(original: Any, app: Any, *args: Any, **kwargs: Any) -> Any:
    """Make a refusal a plain 400, for a stream too."""
    from vllm.v1.engine.async_llm import AsyncLLM

    handlers = app.exception_handlers
    if Exception in handlers and ValueError not in handlers:
        # After the handler for `Exception`, Starlette raises again, which drops the connection.
        handlers[ValueError], layer = handlers[Exception], app.middleware_stack
        # The layers may be built already. To build them again would lose their metrics.
        while layer := getattr(layer, "app", None):
            if hasattr(layer, "add_exception_handler"):
                layer.add_exception_handler(ValueError, handlers[Exception])
    # Another plugin's client, such as vllm-omni's, takes other arguments.
    if isinstance(client := getattr(app.state, "engine_client", None), AsyncLLM):
        client.generate = _checking_streams(client)
    return original(app, *args, **kwargs)


def _checking_streams(client: Any) -> Function:
    """vLLM looks at a streamed request only after it has sent status 200."""
    from vllm.sampling_params import RequestOutputKind

    original, streamed = client.generate, RequestOutputKind.DELTA
    lost = kept.of(client.engine_core, _Inquiry).lost
    checks = rules.of(client) if front_end.is_on() else None

    def generate(prompt: Any, sampling_params: Any, *args: Any, **kwargs: Any) -> Any:
        if sampling_params.output_kind is streamed:
            if lost:
                refuse(errors_in(sampling_params, lost))
            if checks:
                checks.check_as_sent(sampling_params)
                sampling_params.__dict__[front_end.CHECKED_EARLY] = True
        return original(prompt, sampling_params, *args, **kwargs)

    return generate


def in_engine(original: Function) -> Function:
    @functools.wraps(original)
    def add_request(self: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        original(self, request, *args, **kwargs)
        if process.manager().refused and hasattr(self, "output_queue"):
            end_those_in_need(self, [request])

    return add_request


def end_those_in_need(core: Any, requests: Iterable[Any]) -> None:
    for request in list(requests):
        error = next(errors_in(request.sampling_params, process.manager().refused), None)
        if error and not request.is_finished():
            from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
            from vllm.v1.request import RequestStatus

            runtime.logger.warning("ascend_patches: a request is ended: %s %s.", *error)
            core.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
            output = EngineCoreOutput(request.request_id, [], finish_reason=FinishReason.ERROR)
            outputs = EngineCoreOutputs(outputs=[output], finished_requests={request.request_id})
            core.output_queue.put_nowait((request.client_index, outputs))
