"""A reasoning parser needs each marker, such as `</think>`, in a delta of its own, with its text.

Draft tokens put several tokens in a delta. With stop strings, the text lags behind the ids, and
may be cut in the middle of a marker.
"""

import copy
import functools
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from typing import Any

from ascend_patches.core import runtime


def init_chat(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """Wrap the stream on the object, since vllm-ascend puts its own on the class."""
    original(self, *args, **kwargs)
    if kwargs.get("reasoning_parser"):
        stream = self.chat_completion_stream_generator
        self.chat_completion_stream_generator = functools.partial(_chat_stream, stream)


def _chat_stream(stream: Any, request: Any, results: Any, *args: Any, **kwargs: Any) -> Any:
    runtime.count_call("whole_streams")
    markers = _markers(args[3], request.skip_special_tokens is not False)
    choices = defaultdict[int, _Choice](lambda: _Choice(markers, bool(request.stop)))
    is_plain = markers.keys().isdisjoint

    async def regrouped() -> AsyncIterator[Any]:
        async for result in results:
            if request.stop or not all(is_plain(x.token_ids) for x in result.outputs):
                result.outputs = [new for x in result.outputs for new in choices[x.index].take(x)]
            yield result

    return stream(request, regrouped(), *args, **kwargs)


@functools.lru_cache(maxsize=8)
def _markers(tokenizer: Any, skip_special_tokens: bool) -> dict[int, str]:
    """The tags and added tokens that show in the text as they are spelled."""
    added = tokenizer.get_added_vocab()
    return {
        token: piece
        for piece, token in tokenizer.get_vocab().items()
        if (piece in added or piece[:1] + piece[-1:] == "<>")
        and tokenizer.decode([token], skip_special_tokens=skip_special_tokens) == piece
    }


class _Choice:
    """What the parser has not been given yet."""

    def __init__(self, markers: dict[int, str], text_lags: bool) -> None:
        self._markers, self._text_lags = markers, text_lags
        self._text, self._ids, self._logprobs = "", list[int](), list[Any]()

    def take(self, output: Any) -> Iterator[Any]:
        self._text += output.text
        self._ids += output.token_ids
        self._logprobs += output.logprobs or ()
        has_all_text = output.finish_reason or not self._text_lags
        while (marker := next(filter(self._markers.__contains__, self._ids), None)) is not None:
            place, spelling = self._ids.index(marker), self._markers[marker]
            before, found, _ = self._text.partition(spelling)
            if not (found or has_all_text):
                return
            if before or place:
                yield self._give(copy.copy(output), len(before), place)
            if not found:  # a stop has cut it off
                break
            yield self._give(copy.copy(output), len(spelling), 1)
        if has_all_text:
            if self._text or self._ids or output.finish_reason:
                yield self._give(output, len(self._text), len(self._ids), is_last=True)
        elif len(self._ids) > 1:  # the last id waits, so that the text to come has one too
            yield self._give(output, len(self._text), len(self._ids) - 1)

    def _give(self, output: Any, letters: int, tokens: int, is_last: bool = False) -> Any:
        output.text, self._text = self._text[:letters], self._text[letters:]
        output.token_ids, self._ids = self._ids[:tokens], self._ids[tokens:]
        if output.logprobs is not None:
            output.logprobs, self._logprobs = self._logprobs[:tokens], self._logprobs[tokens:]
        if not is_last:
            output.finish_reason = output.stop_reason = None
        return output
