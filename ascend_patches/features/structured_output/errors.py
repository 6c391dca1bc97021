"""A grammar that cannot be followed costs its own request a 400, and harms no other.

The engine says why in the request's `stop_reason`, which every scheduler sends with each output.
The front end then ends the request, as it does for a stop string.
"""

import functools
import re
import weakref
from abc import ABCMeta
from collections import Counter
from collections.abc import Callable
from typing import Any

from ascend_patches.core import runtime
from ascend_patches.features.request_checks.errors import client_error

FAILED = "structured_outputs "
_RULE = re.compile(r"^[ \t]*([\w-]+)[ \t]*::=", re.MULTILINE)


def as_grammar(grammar: object) -> Any:
    """Some schedulers assert the class."""
    kind: type = type(grammar)
    _register(kind)
    return grammar


@functools.cache
def _register(kind: type) -> None:
    from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

    ABCMeta.register(StructuredOutputGrammar, kind)


class Uncompiled:
    """Has ended before it starts, so it is never asked for a mask."""

    def __init__(self, request: Any, cause: str) -> None:
        self._request: Any = weakref.proxy(request)
        self._reason = request.stop_reason = f"{FAILED}does not compile: {cause}"

    def is_terminated(self) -> bool:
        return True

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return []

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        self._request.stop_reason = self._reason  # a stop token has overwritten it
        return False


def create_grammar(original: Any, self: Any, request: Any) -> Any:
    try:
        return original(self, request)
    except Exception as error:
        return as_grammar(Uncompiled(request, _summary(error)))


def end_failed_requests(
    original: Any, self: Any, engine_core_outputs: list[Any], *args: Any, **kwargs: Any
) -> Any:
    failed = [
        output
        for output in engine_core_outputs
        if output.stop_reason
        and str(output.stop_reason).startswith(FAILED)
        and output.request_id in self.request_states
    ]
    if not failed:
        return original(self, engine_core_outputs, *args, **kwargs)
    from vllm.v1.engine import EngineCoreOutput, FinishReason

    ends, waiters = {}, {}
    for output in failed:
        state = self.request_states[output.request_id]
        names = [output.request_id]
        if state.queue is not None:
            waiters[state.queue] = output.stop_reason
            if state.parent_req:  # nobody will read the other completions of `n`
                names = state.parent_req.child_requests
        for name in names:
            ends[name] = EngineCoreOutput(
                name, [], finish_reason=FinishReason.ERROR, stop_reason=output.stop_reason
            )
    others = [output for output in engine_core_outputs if output.request_id not in ends]
    result = original(self, [*others, *ends.values()], *args, **kwargs)
    result.reqs_to_abort.extend(ends)
    for queue, reason in waiters.items():
        queue.put(client_error(reason))
    return result


def checked(original: Callable[..., None]) -> Callable[..., None]:
    """vLLM's validators trip over some malformed grammars, which is a 500.

    Not a `wrap`, which would log and count each refusal as an error of the patch.
    """

    @functools.wraps(original)
    def validate(*args: Any, **kwargs: Any) -> None:
        # It is a method of the parameters, or before 0.17 of the processor that is given them.
        params = args[0] if hasattr(args[0], "structured_outputs") else args[1]
        if params.structured_outputs is None:
            return
        runtime.count_call("grammar_errors")
        _refuse_second_definitions(params.structured_outputs.grammar or "")
        try:
            original(*args, **kwargs)
        except Exception as error:
            refusal = client_error(f"{FAILED}is not valid: {_summary(error)}")
            if isinstance(error, type(refusal)):
                raise
            raise refusal from None

    return validate


def _refuse_second_definitions(grammar: str) -> None:
    """xgrammar refuses them, and guidance, which is tried next, would drop all but the last."""
    names = _RULE.findall(grammar)
    if len(set(names)) < len(names):
        ((name, _),) = Counter(names).most_common(1)
        raise client_error(f"{FAILED}defines the rule {name} twice. Join the definitions with |.")


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]
