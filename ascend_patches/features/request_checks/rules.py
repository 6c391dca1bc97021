"""All that can be wrong with a request's options, or with the engine's settings."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from ascend_patches.features.request_checks import support, values
from ascend_patches.features.request_checks.support import Engine
from ascend_patches.patching import process


def in_request(
    params: Any, config: Any, tokenizer: Any = None, end_tokens: Iterable[int] = ()
) -> values.Errors:
    """Yield each option at fault, with the rest of a sentence that gives the cause and the cure.

    A front end passes its tokenizer and the model's end tokens. Past it, `params` holds the ids.
    """
    engine, model = engine_of(config), config.model_config
    vocab = model.get_vocab_size()
    yield from values.in_numbers(params, vocab, model.max_model_len, 63 if engine.v2 else 64)
    yield from values.in_ids(params, vocab)
    yield from support.in_options(params, engine)
    for name in ("bad_words", "stop"):
        if getattr(params, name) and model.skip_tokenizer_init:
            yield name, "needs a tokenizer. Leave it out, or serve without --skip-tokenizer-init"
    words, stops = _bad_words(params, tokenizer), {*params.all_stop_token_ids, *end_tokens}
    yield from values.in_bans(params, words, stops)
    yield from support.in_sizes(params, words, stops, engine)


def in_settings(config: Any) -> Iterator[str]:
    engine = engine_of(config)
    on_310p = engine.holds("310p_v2_lacks_extras")
    if engine.v2 and engine.holds("ascend_v2_cannot_start"):
        yield (
            "This vllm-ascend's V2 runner builds its request state without the arguments that "
            "vLLM needs, and cannot start. Unset VLLM_USE_V2_MODEL_RUNNER."
        )
    ignores_processors = engine.v2 and (on_310p or engine.holds("v2_states_take_tensors"))
    if ignores_processors and config.model_config.logits_processors:
        yield (
            "This V2 runner would ignore the custom logits processors. "
            f"Remove --logits-processors{engine.other_way('v2')}."
        )
    if getattr(config, "watermark_config", None) and (on_310p or engine.drafts):
        yield (
            "vllm-ascend cannot write a watermark on the 310P, or with speculative decoding. "
            "Remove --watermark-config."
        )


def engine_of(config: Any) -> Engine:
    import vllm.envs as envs

    facts = process.manager().facts
    assert facts is not None
    v2 = getattr(config, "use_v2_model_runner", getattr(envs, "VLLM_USE_V2_MODEL_RUNNER", True))
    return Engine(
        facts,
        v2=bool(v2) and not any(map(Engine(facts).holds, ("v1_is_forced", "310p_has_only_v1"))),
        drafts=config.speculative_config is not None,
        asynchronous=bool(config.scheduler_config.async_scheduling),
        other_mode=config.model_config.logprobs_mode != "raw_logprobs",
    )


def _bad_words(params: Any, tokenizer: Any) -> list[list[int]]:
    if params.bad_words and tokenizer is not None:
        params = copy.copy(params)
        try:
            params.update_from_tokenizer(tokenizer)
        except IndexError:  # vLLM looks at the first token of a word that has none
            return [[]]
    return params.bad_words_token_ids or []
