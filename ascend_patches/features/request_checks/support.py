"""Options that a release's runner would ignore in silence, or die of."""

from collections.abc import Iterator, Set
from dataclasses import dataclass
from typing import Any

from ascend_patches.features.request_checks.values import Objections

_USE_V1 = "Leave it out, or serve without VLLM_USE_V2_MODEL_RUNNER"
_NO_DRAFTS = "Leave it out, or serve without speculative decoding"
# For these, 0 is a setting like any other.
_UNUSED_IF_NONE = (
    "logprobs",
    "prompt_logprobs",
    "prompt_logprob_token_ids",
    "thinking_token_budget",
)
_NEUTRAL = {"top_p": 1, "top_k": -1, "repetition_penalty": 1}
_310P_ALWAYS = (
    *("logprob_token_ids", "prompt_logprobs", "prompt_logprob_token_ids"),
    *("thinking_token_budget", "trace_decode_token_ids"),
)
_310P_BEFORE_35 = (
    *("min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "min_tokens"),
    *("logprobs", "bad_words", "logit_bias", "allowed_token_ids"),
)


@dataclass(frozen=True)
class Engine:
    """`release` is the minor version that vLLM and vllm-ascend share."""

    release: int
    v2: bool = False
    on_310p: bool = False
    drafts: bool = False
    asynchronous: bool = False
    logprobs_mode: str = "raw_logprobs"


def to_options(params: Any, engine: Engine) -> Objections:
    for name, where, cure in _unserved(engine):
        value = getattr(params, name, None)
        if value is not None and (
            name in _UNUSED_IF_NONE or (value and value != _NEUTRAL.get(name))
        ):
            yield name, f"does not work {where} in vllm-ascend 0.{engine.release}. {cure}"


def to_sizes(params: Any, words: list[list[int]], stops: Set[int], engine: Engine) -> Objections:
    """The V2 sampler's tables have a fixed size, and its worker raises when one is too small."""
    if not engine.v2 or engine.on_310p:
        return
    sizes = [
        ("allowed_token_ids", len(params.allowed_token_ids or ()), 1024, "ids"),
        ("logit_bias", len(params.logit_bias or ()), 1024, "ids"),
        ("stop_token_ids", len(stops) if params.min_tokens else 0, 128, "ids with the model's own"),
    ]
    if engine.release < 28:  # later, vLLM counts them itself, against a limit that can be set
        sizes.append(("bad_words", len(words), 128, "token sequences"))
    if engine.release < 35:
        sizes.append(("bad_words", sum(map(len, words)), _most_bad_tokens(), "tokens"))
    for name, size, limit, unit in sizes:
        if size > limit:
            yield name, f"has {size} {unit}, and the V2 runner takes {limit}. Shorten it"


def _most_bad_tokens() -> int:
    import vllm.envs as envs

    return getattr(envs, "VLLM_MAX_BAD_WORDS_TOTAL_TOKENS", 1024)


def _unserved(engine: Engine) -> Iterator[tuple[str, str, str]]:
    release, drafts = engine.release, engine.drafts
    with_drafts = {
        "min_p": release < 14,
        "logit_bias": release < 14,
        "thinking_token_budget": release < 21,
        "logprob_token_ids": engine.v2 and 27 <= release < 34,
    }
    on_v2 = dict.fromkeys(("allowed_token_ids", "logit_bias", "min_tokens"), release < 15) | {
        "bad_words": release < 17,
        "thinking_token_budget": release < 28,
        "logprob_token_ids": release < 26,
    }
    on_310p = (
        dict.fromkeys(_310P_BEFORE_35, release < 35)
        | dict.fromkeys(("temperature", "top_p", "top_k"), release < 28)
        | dict.fromkeys(_310P_ALWAYS, True)
    )
    for applies, table, where, cure in (
        (drafts, with_drafts, "with draft tokens", _NO_DRAFTS),
        (engine.v2, on_v2, "on the V2 runner", _USE_V1),
        (engine.v2 and engine.on_310p, on_310p, "on the 310P's V2 runner", "Leave it out"),
    ):
        yield from ((name, where, cure) for name, fails in table.items() if applies and fails)
    if engine.asynchronous and drafts and release < 14:
        # vLLM means to refuse this, but asks before the words have their tokens.
        yield "bad_words", "with both draft tokens and async scheduling", _NO_DRAFTS
    if engine.asynchronous and release < 21:
        yield "thinking_token_budget", "with async scheduling", "Serve with --no-async-scheduling"
    if engine.v2 and engine.on_310p and engine.logprobs_mode != "raw_logprobs":
        where = f"as {engine.logprobs_mode} on the 310P's V2 runner"
        yield "logprobs", where, "Serve with --logprobs-mode raw_logprobs"
