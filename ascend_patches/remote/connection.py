"""HTTP to one address, and to no other."""

import os
import ssl
import time
from dataclasses import dataclass
from typing import Any

import httpx

from ascend_patches.errors import PatchError

KEY = "OPENAI_API_KEY"
TIMEOUT = 300
WAITS = (1, 2, 4, 8, 15)  # seconds, after each status 429
_LONGEST_WAIT = 60


class Unusable(PatchError):
    """The server cannot be checked, or not any further."""


@dataclass(frozen=True)
class Reply:
    status: int  # 0 if none came
    text: str
    data: Any = None  # if the text is JSON


class Connection:
    def __init__(self, url: str) -> None:
        self.url = _address(url)
        self.key = os.environ.get(KEY, "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise PatchError(f"{KEY} holds a character that HTTP cannot carry. Set it again.")
        self._http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self.key}"} if self.key else {},
            # A proxy from the environment, or a redirect, would take the key elsewhere.
            trust_env=False,
            follow_redirects=False,
            verify=ssl.create_default_context(),
            timeout=httpx.Timeout(TIMEOUT, connect=10),
            # vLLM drops a connection after an error, which the next request would take for a crash.
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    def close(self) -> None:
        self._http.close()

    def send(self, route: str, body: dict[str, Any] | None = None) -> Reply:
        for wait in (*WAITS, None):
            try:
                response = self._http.request("POST" if body else "GET", route, json=body)
            except httpx.RequestError as error:
                return Reply(0, f"{type(error).__name__}: {error}")
            if response.status_code != httpx.codes.TOO_MANY_REQUESTS:
                try:
                    return Reply(response.status_code, response.text, response.json())
                except ValueError:
                    return Reply(response.status_code, response.text)
            if wait is not None:
                asked = response.headers.get("Retry-After", "")
                time.sleep(min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else wait)
        raise Unusable(
            f"{self.url} answered {len(WAITS) + 1} times in a row with status 429, too many "
            "requests. Raise the rate limit, or give the address of the replica itself."
        )

    def quote(self, text: object) -> str:
        """The server's words on one line. They hold no key, and cannot drive a terminal."""
        hidden = str(text).replace(self.key, f"${KEY}") if self.key else str(text)
        line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(hidden.split()))
        return line if len(line) <= 400 else f"{line[:400]} ..."

    def error_in(self, reply: Reply) -> str:
        if not reply.status:
            return f"no answer ({self.quote(reply.text)})"
        match reply.data:
            case {"error": {"message": message}} | {"error": message} | {"message": message}:
                return f"status {reply.status}: {self.quote(message)}"
        return f"status {reply.status}: {self.quote(reply.text)}"

    def unusable(self, route: str, reply: Reply) -> Unusable:
        """Say why this reply is not vLLM's answer, and what to do."""
        what, cure = self.error_in(reply), "Give the address of the vLLM server itself."
        if not reply.status:
            cure = "Check the address, and that the server runs. Proxy variables are not used."
        elif httpx.codes.is_redirect(reply.status):
            what = f"a redirect (status {reply.status}), which is never followed"
        elif reply.text.lstrip().startswith("<"):
            what = f"an HTML page (status {reply.status}), as a proxy or a login page does"
        elif reply.status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            cure = f"It rejects the key in {KEY}." if self.key else f"Put its API key in {KEY}."
        elif reply.status == httpx.codes.OK:
            what = f"an answer that is not vLLM's ({what})"
        return Unusable(f"{self.url}{route} gave {what}. {cure}")


def _address(text: str) -> str:
    # The text is not repeated, since it may hold a password.
    wrong = PatchError("--url must look like http://HOST:PORT, with no user, password or query.")
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        raise wrong from None
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query:
        raise wrong
    if url.fragment or not 0 < (url.port or 80) < 2**16:
        raise wrong
    return str(url).rstrip("/").removesuffix("/v1")
