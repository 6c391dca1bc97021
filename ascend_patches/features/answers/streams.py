"""The streams of the completions and chat routes."""

import copy
import functools
import re
from collections.abc import AsyncIterator
from typing import Any

from ascend_patches.core import runtime

# A quote inside a JSON string has a backslash before it, so this matches only a key.
_TOKEN_IDS = re.compile(r'token_ids": ?\[[\d, ]*\]')


class _WorthSending(str):
    """A text that vLLM does not take for an empty first chunk, which it would skip."""

    def __bool__(self) -> bool:
        return True


def completion_stream(
    original: Any, self: Any, request: Any, prompts: Any, results: Any, *args: Any, **kwargs: Any
) -> Any:
    """Each choice's `text_offset` runs on from its last token, as in a whole answer."""
    offsets: dict[tuple[int, int], int] = {}
    choice = (0, 0)  # the one whose chunk is being made

    async def choice_by_choice() -> AsyncIterator[Any]:
        nonlocal choice
        async for prompt, result in results:
            for output in _with_endings(result).outputs:
                choice, result.outputs = (prompt, output.index), [output]
                yield prompt, result

    def create_logprobs(**arguments: Any) -> Any:
        start = arguments["initial_text_offset"] = offsets.get(choice, 0)
        logprobs = self._create_completion_logprobs(**arguments)
        offsets[choice] = start + len("".join(logprobs.tokens))
        return logprobs

    for_this_stream = copy.copy(self)
    for_this_stream._create_completion_logprobs = create_logprobs
    return original(for_this_stream, request, prompts, choice_by_choice(), *args, **kwargs)


def init_chat(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """Wrap the stream on the object, since vllm-ascend puts its own on the class."""
    original(self, *args, **kwargs)
    stream = self.chat_completion_stream_generator
    self.chat_completion_stream_generator = functools.partial(_chat_stream, stream)


def _chat_stream(stream: Any, request: Any, results: Any, *args: Any, **kwargs: Any) -> Any:
    runtime.count_call("whole_streams")
    results = (_with_endings(result) async for result in results)
    if not (request.logprobs and request.include_reasoning) or request.return_token_ids:
        return stream(request, results, *args, **kwargs)
    # Only with this does vLLM send a chunk whose text a parser has taken or held back.
    with_ids = copy.copy(request)
    with_ids.return_token_ids = True
    chunks = stream(with_ids, results, *args, **kwargs)
    return (_TOKEN_IDS.sub('token_ids":null', chunk) async for chunk in chunks)


def _with_endings(result: Any) -> Any:
    for output in result.outputs:
        if output.finish_reason and not output.token_ids:
            output.text = _WorthSending(output.text)
    return result
