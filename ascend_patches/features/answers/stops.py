"""Where an answer ends.

These run for each request, most of them at each step, where a `wrap` would cost a quarter more.
"""

import functools
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ascend_patches.core import runtime
from ascend_patches.patching import kept


@dataclass
class _Cut:
    """How many tokens of the last step came after the stop."""

    tokens: int = 0


def at_the_first_stop_string(original: Callable[..., Any]) -> Callable[..., Any]:
    """The detokenizer's `update`: it keeps no token after the one that completes a stop string."""

    @functools.wraps(original)
    def update(self: Any, new_token_ids: list[int], stop_terminated: bool) -> Any:
        if not self.stop:
            return original(self, new_token_ids, stop_terminated)
        too_early = self.min_tokens and self.min_tokens - len(self.output_token_ids)
        has_no_text = stop_terminated and not self.include_stop_str_in_output
        ends = [len(self.output_text)]  # of the text so far, and after each new token
        for token in new_token_ids[:-1] if has_no_text else new_token_ids:
            self.token_ids.append(token)
            self.output_text += self.decode_next(token)
            ends.append(len(self.output_text))
        if has_no_text:
            self.token_ids.extend(new_token_ids[-1:])
        searched = ends[min(too_early, len(ends) - 1) if too_early > 0 else 0]
        if searched == ends[-1]:
            return None

        text, reach = self.output_text, 1 + searched - ends[-1]
        first, end = None, len(text) + 1
        for stop in self.stop:
            start = text.find(stop, reach - len(stop))
            if start >= 0 and start + len(stop) < end:
                first, end = stop, start + len(stop)
        if first is not None:
            runtime.count_call("stops")
            self.output_text = text[: end if self.include_stop_str_in_output else end - len(first)]
            if surplus := len(new_token_ids) - bisect_left(ends, end):
                # The caller streams this very list.
                del new_token_ids[-surplus:], self.token_ids[-surplus:]
                kept.put(self, _Cut(surplus))
        return first

    return update


def with_a_row_for_each_token(original: Callable[..., Any]) -> Callable[..., Any]:
    """An output has logprobs and routed experts for its own tokens, and for no others."""

    @functools.wraps(original)
    def new_completion_output(self: Any, token_ids: Any, finish_reason: Any, *rest: Any) -> Any:
        if finish_reason is None and token_ids:
            return original(self, token_ids, finish_reason, *rest)
        cut, scores = kept.of(self.detokenizer, _Cut), self.logprobs_processor
        surplus, cut.tokens = cut.tokens, 0
        if surplus and scores.logprobs:
            for row in scores.logprobs[-surplus:]:
                scores.cumulative_logprob -= next(iter(row.values())).logprob
            scores.logprobs = scores.logprobs[:-surplus]
        output = original(self, token_ids, finish_reason, *rest)
        if output.logprobs and not output.token_ids:
            output.logprobs = type(output.logprobs)()  # a slice of FlatLogprobs cannot be empty
        if surplus and getattr(output, "routed_experts", None) is not None:
            output.routed_experts = output.routed_experts[:-surplus]
        return output

    return new_completion_output


def with_the_models_stops(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def update_from_generation_config(
        self: Any, generation_config: Any, eos_token_id: int | None = None
    ) -> None:
        original(self, generation_config, eos_token_id)
        if (stops := frozenset(self.stop_token_ids)) != self._stop_token_ids_set:
            runtime.count_call("stops")
            self._stop_token_ids_set = stops

    return update_from_generation_config
