"""A grammar starts right after the reasoning ends, which may be amid the draft tokens."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from ascend_patches.core import runtime
from ascend_patches.patching import kept


@dataclass
class _Read:
    tokens: int


def grammar_bitmask(
    original: Any, self: Any, requests: Any, request_ids: list[str], drafts_by_request: Any
) -> Any:
    """vLLM leaves all rows of such a step free. A request has a row a draft token, and one more."""
    bitmask, first_row = original(self, requests, request_ids, drafts_by_request), 0
    for request_id in request_ids if drafts_by_request else ():
        request, scheduled = requests[request_id], drafts_by_request.get(request_id, ())
        drafts = list(takewhile((-1).__lt__, scheduled))
        if drafts and not self.should_fill_bitmask(request):
            # A copy of a long thought would cost more than the rest of the step.
            tokens = request._all_token_ids
            tokens += drafts
            try:
                reasoning = _count_reasoning(self, request, tokens, drafts)
            finally:
                del tokens[-len(drafts) :]
            if reasoning:
                _fill(self._grammar_bitmask, first_row + reasoning, request, drafts[reasoning:])
        first_row += len(scheduled) + 1
    return bitmask


def noting_the_end(original: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    """Not a `wrap`, which costs more, since this runs for each request at each step."""

    @functools.wraps(original)
    def should_advance(self: Any, request: Any) -> bool:
        state = request.structured_output_request
        if state is None or state.reasoning_ended or self.should_fill_bitmask(request):
            return original(self, request)
        runtime.count_call("grammar_after_reasoning")
        _read_reasoning(self, request)
        return False

    return should_advance


def _read_reasoning(manager: Any, request: Any) -> None:
    """vLLM looks for the end only in a step's last token, and drops what follows the end.

    With async scheduling, 0.13 looks at no token at all.
    """
    state, tokens = request.structured_output_request, request.all_token_ids
    read = kept.find(state, _Read)
    new = tokens[read.tokens if read else request.num_prompt_tokens :]
    kept.put(state, _Read(len(tokens)))
    if reasoning := _count_reasoning(manager, request, tokens, new):
        state.reasoning_ended = True
        if answer := new[reasoning:]:
            state.grammar.accept_tokens(request.request_id, answer)


def _count_reasoning(manager: Any, request: Any, tokens: Sequence[int], new: list[int]) -> int:
    """`tokens` ends with `new`. Return how many of those are reasoning, or 0 if it goes on."""
    by_request = hasattr(manager, "_get_reasoner")
    reasoner = manager._get_reasoner(request) if by_request else manager.reasoner
    has_ended, known = reasoner.is_reasoning_end_streaming, len(tokens) - len(new)
    if not (new and has_ended(tokens, new)):
        return 0
    return next(n for n in range(1, len(new) + 1) if has_ended(tokens[: known + n], new[:n]))


def _fill(bitmask: Any, first_row: int, request: Any, drafts: list[int]) -> None:
    """Mask the rows up to the first draft token that the grammar forbids, so that it fails."""
    grammar = request.structured_output_request.grammar
    valid, accepted = grammar.validate_tokens(drafts), 0
    while not grammar.is_terminated():
        grammar.fill_bitmask(bitmask, first_row + accepted)
        if accepted == len(valid):
            break
        grammar.accept_tokens(request.request_id, [valid[accepted]])
        accepted += 1
    if accepted:
        grammar.rollback(accepted)
