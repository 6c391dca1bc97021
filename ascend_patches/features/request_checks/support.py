"""Options that a release's runner would ignore in silence, or die of.

Which releases those are is in the registry's `conditions`.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ascend_patches.core import gates
from ascend_patches.core.facts import Facts
from ascend_patches.core.registry import loader
from ascend_patches.features.bad_words import spelling
from ascend_patches.features.request_checks.values import Errors

# A condition of the registry, how the engine runs, and the options that then do not work.
_UNSERVED = (
    ("v2_drafts_lack_min_p_and_bias", "v2 drafts", "min_p logit_bias"),
    ("async_drafts_ignore_bad_words", "asynchronous drafts", "bad_words"),
    ("v1_holds_no_thinking_budgets", "drafts", "thinking_token_budget"),
    ("v1_holds_no_thinking_budgets", "asynchronous", "thinking_token_budget"),
    ("v2_has_no_bias", "v2", "allowed_token_ids logit_bias min_tokens"),
    ("v2_has_no_states", "v2", "bad_words"),
    ("v2_has_no_chosen_logprobs", "v2", "logprob_token_ids"),
    ("v2_has_no_thinking_budgets", "v2", "thinking_token_budget"),
    ("v2_drafts_lack_chosen_ids", "v2 drafts", "logprob_token_ids"),
    ("310p_v2_is_only_greedy", "v2", "temperature"),
    ("310p_v2_has_no_options", "v2", "repetition_penalty presence_penalty frequency_penalty min_p"),
    ("310p_v2_has_no_options", "v2", "allowed_token_ids bad_words logit_bias min_tokens"),
    ("310p_v2_has_no_options", "v2", "logprobs structured_outputs"),
    ("310p_v2_has_no_options", "v2", "logprob_token_ids prompt_logprobs"),
    ("310p_v2_has_no_options", "v2", "thinking_token_budget trace_decode_token_ids"),
    ("310p_v2_lacks_extras", "v2 processed", "trace_decode_token_ids"),
)
# Each way in which an engine may run: in words, and how to serve otherwise.
_WAYS = {
    "v2": ("on the V2 runner", "with VLLM_USE_V2_MODEL_RUNNER=0"),
    "drafts": ("with draft tokens", "without speculative decoding"),
    "asynchronous": ("with async scheduling", "with --no-async-scheduling"),
    "processed": ("with processed logprobs", "with --logprobs-mode raw_logprobs"),
}
# For these, 0 is a setting like any other.
_UNUSED_IF_NONE = (
    *("logprobs", "prompt_logprobs", "prompt_logprob_token_ids"),
    *("seed", "thinking_token_budget"),
)
_NEUTRAL = {"n": 1, "top_p": 1, "top_k": -1, "repetition_penalty": 1}


@dataclass(frozen=True)
class Engine:
    facts: Facts
    v2: bool = False
    drafts: bool = False
    asynchronous: bool = False
    processed: bool = False  # its logprobs are
    _known: dict[str, bool] = field(default_factory=dict, compare=False)

    def holds(self, condition: str) -> bool:
        if condition not in self._known:
            self._known[condition] = gates.holds(loader.condition(condition), self.facts)
        return self._known[condition]

    @cached_property
    def unserved(self) -> list[tuple[str, list[str]]]:
        """Each option that does not work here, and the ways of running that are the cause."""
        return [
            (name, how.split())
            for condition, how, names in _UNSERVED
            if all(getattr(self, way) for way in how.split()) and self.holds(condition)
            for name in names.split()
        ]

    @cached_property
    def has_tables(self) -> bool:
        """Its sampler keeps each request's lists in tables of a fixed size."""
        return self.v2 and not self.holds("310p_has_its_own_v2")

    def other_way(self, way: str) -> str:
        """Advice to add to a refusal, if this release can follow it."""
        return f", or serve {_WAYS[way][1]}" if way != "v2" or self.holds("v1_exists") else ""


def uses(params: Any, option_name: str) -> bool:
    """Tell whether a request sets this option to something that is not neutral.

    Every request that is not greedy uses `temperature`, and only such a one can use `seed`.
    """
    value = getattr(params, option_name, None)
    if value is None or (option_name == "seed" and not params.temperature):
        return False
    return option_name in _UNUSED_IF_NONE or bool(value and value != _NEUTRAL.get(option_name))


def in_options(params: Any, engine: Engine) -> Errors:
    for name, ways in engine.unserved:
        if uses(params, name):
            where = " ".join(_WAYS[way][0] for way in ways)
            here = f"in vllm-ascend {engine.facts.vllm_ascend} on this chip"
            cure = "Set it to 0" if name == "temperature" else "Leave it out"
            yield name, f"does not work {where} {here}. {cure}{engine.other_way(ways[-1])}"


def in_sizes(params: Any, words: Sequence[list[int]], stops: Set[int], engine: Engine) -> Errors:
    """The V2 sampler's worker raises when one of its tables is too small."""
    has_lists = words or params.allowed_token_ids or params.logit_bias or params.min_tokens
    if not (has_lists and engine.has_tables):
        return
    sizes = [
        ("allowed_token_ids", len(params.allowed_token_ids or ()), 1024, "ids"),
        ("logit_bias", len(params.logit_bias or ()), 1024, "ids"),
        ("stop_token_ids", len(stops) if params.min_tokens else 0, 128, "ids with the model's own"),
    ]
    if words:
        most_words, most_tokens = spelling.limits()
        sizes.append(("bad_words", len(words), most_words, "token sequences"))
        sizes.append(("bad_words", sum(map(len, words)), most_tokens, "tokens"))
    for name, size, limit, unit in sizes:
        if size > limit:
            yield name, f"has {size} {unit}, and the V2 runner takes {limit}. Shorten it"
