"""Asks for a completion or a chat, streamed or whole, and gives the answer in one form."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import httpx

CLIENTS = 16  # twice the engine's batch, so that some always wait
RULED_OUT = -9999  # the API's minus infinity


@dataclass
class Answer:
    text: str = ""
    ids: list = field(default_factory=list)  # with `return_token_ids`
    prompt_ids: list = field(default_factory=list)
    tokens: list = field(default_factory=list)  # with `logprobs`, as are the next three
    logprobs: list = field(default_factory=list)
    rivals: list = field(default_factory=list)  # for each token, text -> logprob
    offsets: list = field(default_factory=list)  # completions only
    usage: tuple = ()  # the prompt's tokens, and the answer's
    finish: str | None = None
    stop: str | int | None = None
    error: str | None = None  # it starts with the status, if there is one


def ask(http, request, heard=lambda: None):
    """The option `chat` picks the route. `heard` is called at each chunk, and True hangs up."""
    answer, (route, body) = Answer(), _body(request)
    try:
        with http.stream("POST", route, json=body) as reply:
            if not reply.is_success:
                return Answer(error=f"{reply.status_code} {reply.read().decode()}")
            # Not `iter_lines`: it also splits at characters that an answer may hold.
            rest = b""
            for data in reply.iter_bytes():
                *lines, rest = (rest + data).split(b"\n")
                for line in (each for each in lines if each.startswith(b"data: {")):
                    _add_chunk(answer, json.loads(line[6:]))
                    if heard():
                        return answer
            if not body.get("stream"):
                _add_chunk(answer, json.loads(rest))
    except httpx.TransportError as error:
        answer.error = repr(error)
    return answer


def ask_all(http, requests, disturb=None):
    """All at once. `disturb` is called again and again, with some progress between the calls."""
    progress = threading.Event()
    with ThreadPoolExecutor(CLIENTS) as clients:
        jobs = [clients.submit(ask, http, request, progress.set) for request in requests]
        while disturb and wait(jobs, timeout=0.02).not_done:
            if progress.is_set():
                disturb()
                progress.clear()
        return [job.result() for job in jobs]


def _body(request):
    body = {"model": "tiny", "temperature": 0, **request.options}
    if body.get("stream"):
        body["stream_options"] = {"include_usage": True}
    if not body.pop("chat", False):
        return "/v1/completions", body | {"prompt": request.prompt}
    if "logprobs" in body:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    return "/v1/chat/completions", body | {
        "messages": [{"role": "user", "content": request.prompt}]
    }


def _add_chunk(answer, chunk):
    """A whole answer is a stream of one chunk."""
    if "error" in chunk:
        answer.error = str(chunk["error"])
        return
    if usage := chunk.get("usage"):
        answer.usage = usage["prompt_tokens"], usage["completion_tokens"]
    for choice in chunk["choices"]:
        message = choice.get("message") or choice.get("delta") or {}
        answer.text += message.get("reasoning") or ""
        answer.text += choice.get("text") or message.get("content") or ""
        answer.ids += choice.get("token_ids") or []
        answer.prompt_ids += choice.get("prompt_token_ids") or chunk.get("prompt_token_ids") or []
        answer.finish, answer.stop = choice.get("finish_reason"), choice.get("stop_reason")
        _add_logprobs(answer, choice.get("logprobs") or {})


def _add_logprobs(answer, given):
    rows = list(given.get("top_logprobs", []))
    answer.tokens += given.get("tokens", [])
    answer.logprobs += given.get("token_logprobs", [])
    answer.offsets += given.get("text_offset", [])
    for entry in given.get("content") or []:
        answer.tokens.append(entry["token"])
        answer.logprobs.append(entry["logprob"])
        rows.append({each["token"]: each["logprob"] for each in entry["top_logprobs"][::-1]})
    # Tokens that are ruled out tie, so any of them may fill a row.
    answer.rivals += [{k: v for k, v in (row or {}).items() if v > RULED_OUT} for row in rows]
