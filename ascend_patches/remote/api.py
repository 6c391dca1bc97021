"""Asks a vLLM server for answers, and tells an error of one request from the engine's death."""

import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

from ascend_patches.errors import suggest
from ascend_patches.remote.connection import Connection, Unusable
from ascend_patches.remote.messages import (
    COMPLETIONS,
    Answer,
    Request,
    Tokens,
    answers_in,
    request,
)
from ascend_patches.remote.traffic import Traffic

CLIENTS = 7  # few, so that requests join a batch as others leave it
_HELLO = request((300,), 1)
_REFUSALS, _FAILURE = (400, 422), 500


@dataclass
class Died(Exception):
    request: Request
    error: str
    beside: Sequence[Request] = ()


@dataclass(frozen=True)
class Failure:
    """An error that the server outlived."""

    is_refusal: bool
    error: str


Outcome = list[Answer] | Failure


class Api:
    def __init__(self, connection: Connection, model: str | None, is_idle: bool) -> None:
        self.connection = connection
        self.model = _model(connection, model)
        self.vllm = _version(connection)
        self.traffic = Traffic(connection, is_idle)
        self.common: dict[str, Any] = {"model": self.model}
        self.requests = self._answers = self._new_refusals = 0
        self._counting = threading.Lock()
        self._offered: dict[tuple[str, str], bool] = {}
        if isinstance(hello := self._send(_HELLO), Failure):
            raise Unusable(f"the server does not answer a plain completion: {hello.error}")
        if self.offers("watermarking"):
            self.common["watermarking"] = False  # a watermark would steer the draws

    def ask(self, asked: Request) -> Outcome:
        try:
            outcome = self._send(asked)
        except Unusable:
            self.require_life(asked)
            raise
        if isinstance(outcome, Failure):
            # Some releases report a dead engine with status 400.
            self.require_life(asked)
        return outcome

    def ask_all(self, requests: Sequence[Request], clients: int = CLIENTS) -> list[Outcome]:
        self.require_no_traffic()
        pool = ThreadPoolExecutor(clients)
        try:
            jobs = [pool.submit(self.ask, each) for each in requests]
            wait(jobs, return_when=FIRST_EXCEPTION)
        finally:
            pool.shutdown(cancel_futures=True)
        jobs = [job for job in jobs if not job.cancelled()]
        if deaths := [error for job in jobs if isinstance(error := job.exception(), Died)]:
            # The plain requests of a batch die with the one that is the cause.
            death = max(deaths, key=lambda each: bool(each.request.options))
            raise replace(death, beside=[each.request for each in deaths if each is not death])
        return [job.result() for job in jobs]

    def require_life(self, last: Request) -> None:
        """`last` takes the blame."""
        reply = self.connection.send(COMPLETIONS, _HELLO.body(self.common))
        self._count(_HELLO, reply.status)
        if reply.status in (0, *_REFUSALS) or reply.status >= _FAILURE:
            raise Died(last, self.connection.error_in(reply))

    def require_no_traffic(self) -> None:
        self.traffic.require_only(self._answers, self._new_refusals)
        self._new_refusals = 0

    def offers(self, option: str, route: str = COMPLETIONS) -> bool:
        """vLLM ignores a field that it does not know, and names one that has the wrong type."""
        if (option, route) not in self._offered:
            prompts = _HELLO.prompts if route == COMPLETIONS else ("Hi",)
            outcome = self.ask(Request(prompts, 1, {option: "?"}, route))
            self._offered[option, route] = isinstance(outcome, Failure) and option in outcome.error
        return self._offered[option, route]

    def tokenize(self, text: str | list[dict[str, str]], **options: bool) -> Tokens:
        """A text or a chat. It gives no tokens if the server cannot."""
        body = {"model": self.model, "add_special_tokens": False, **options}
        body |= {"prompt" if isinstance(text, str) else "messages": text}
        match self.connection.send("/tokenize", body).data:
            case {"tokens": [*tokens]}:
                return tuple(token for token in tokens if isinstance(token, int))
        return ()

    def _send(self, asked: Request) -> Outcome:
        reply = self.connection.send(asked.route, asked.body(self.common))
        self._count(asked, reply.status)
        is_html = reply.text.lstrip().startswith("<")
        if reply.status in (*_REFUSALS, _FAILURE) and not is_html:
            return Failure(reply.status in _REFUSALS, self.connection.error_in(reply))
        try:
            if answers := answers_in(reply.data):
                return answers
        except (KeyError, TypeError, ValueError, AttributeError):
            pass
        raise self.connection.unusable(asked.route, reply)

    def _count(self, asked: Request, status: int) -> None:
        with self._counting:
            self.requests += 1
            if status in _REFUSALS:
                self._new_refusals += asked.answers
            else:
                self._answers += asked.answers


def _model(connection: Connection, named: str | None) -> str:
    reply = connection.send("/v1/models")
    try:
        served = [str(model["id"]) for model in reply.data["data"]]
    except (KeyError, TypeError):
        raise connection.unusable("/v1/models", reply) from None
    if not served:
        raise Unusable("the server lists no model.")
    if named is not None and named not in served:
        raise Unusable(connection.quote(f"it does not serve {named!r}. {suggest(named, served)}"))
    return named or served[0]


def _version(connection: Connection) -> str | None:
    match connection.send("/version").data:
        case {"version": str(version)}:
            return connection.quote(version)
    return None
