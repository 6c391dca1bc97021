"""Sees other clients' requests in the server's metrics."""

import re
import time

from ascend_patches.remote.connection import Connection, Unusable

WATCH = 3  # seconds
_STARTED = "time_to_first_token_seconds_count"  # rises once for each answer that begins
_BUSY = ("num_requests_running", "num_requests_waiting")
_SERIES = re.compile(r"^vllm:(\w+)\{(.*)\} (\d+\.?\d*(?:e\+\d+)?)$", re.MULTILINE)
_HARM = "The probes can kill an unpatched engine, or change other clients' answers."


class Traffic:
    def __init__(self, connection: Connection, is_idle: bool) -> None:
        """Refuses a server that is in use. `is_idle` is the user's word, where nothing shows."""
        self._connection = connection
        self._started = self._read().get(_STARTED)
        self.is_visible = self._started is not None
        if self.is_visible:
            time.sleep(WATCH)
            now = self._read()
            if now.get(_STARTED) != self._started or any(map(now.get, _BUSY)):
                raise Unusable(f"the server has other traffic. {_HARM} Take it out of service.")
        elif not is_idle:
            raise Unusable(
                f"{connection.url}/metrics does not show whether the server has other traffic. "
                f"{_HARM} Take it out of service, and then add --idle."
            )

    def require_only(self, answers: int, new_refusals: int) -> None:
        """Ours in all. A request that the engine refused late has been counted as an answer."""
        if self._started is None:
            return
        # A server that has just died shows no metrics. The next request will find that out.
        unknown = self._read().get(_STARTED, 0) - self._started - answers
        if unknown > new_refusals:
            raise Unusable(f"other traffic has arrived. {_HARM} Take the server out of service.")
        self._started += max(unknown, 0)

    def has_draft_tokens(self) -> bool:
        return "spec_decode_num_drafts_total" in self._read()

    def watermarked_answers(self) -> float:
        return self._read('status="watermarked"').get("watermark_requests_total", 0)

    def _read(self, label: str = "") -> dict[str, float]:
        """The sum of each series over the engines."""
        sums: dict[str, float] = {}
        text = self._connection.send("/metrics").text
        for name, labels, value in _SERIES.findall(text):
            sums[name] = sums.get(name, 0) + float(value) * (label in labels)
        return sums
